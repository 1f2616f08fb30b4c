// Asking the server, and building elements. Text only ever enters the page as text.

export const $ = (selector) => document.querySelector(selector);
export const number = (value) => value.toLocaleString("en");

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function say(target, text, kind = "") {
  target.textContent = text;
  target.className = kind;
}

/** The response; or an error whose message is for the reader, and whose `answer` and `status` are the server's. */
export async function request(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server does not answer. See that modcap serve is still running.");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const reason = typeof answer.detail === "string" ? answer.detail : "something went wrong. See the server's window.";
  const message = reason.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  throw Object.assign(new Error(message), { answer, status: response.status });
}

export const ask = async (path, options) => (await request(path, options)).json();
export const fetchItems = async (ids) => (ids.length ? ask(`items?${ids.map((id) => `id=${id}`).join("&")}`) : []);
export const pictureOf = (item, size) => `api/items/${item.id}/picture?size=${size}&v=${item.version}`;
export const nameOf = (item) => (item.window ? `${item.name} at ${item.window[0]}, ${item.window[1]}` : item.name);

/** Gives a function that tells whether no later call has been made, so that a slow answer never replaces a newer one. */
export function turns() {
  let last = 0;
  return () => {
    const own = ++last;
    return () => own === last;
  };
}
