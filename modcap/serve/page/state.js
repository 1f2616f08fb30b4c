// All that the page knows. Actions change it with `update`, and every view then draws itself from it.

export const state = {
  about: null, // The model's name and the collection, as the server gives them.
  progress: null, // The server's counts, and the state of its work.
  trouble: "", // Why the server cannot be asked.
  reconnections: 0, // How often it has come back. What failed meanwhile is then fetched again.
  place: null, // Where the reader is. `place.js` keeps it in the address.
  list: null, // The `ids` that the search found, and the progress `at` which it did.
  listError: "",
  relistings: 0, // How often the same search was asked for again.
  items: new Map(), // By id. One that has gone is null.
  drafts: new Map(), // What was typed and not saved, by the item's id.
  done: [], // This tab's changes, oldest first, each as its item's `id` and the number of the `change`.
  undone: [],
  toast: null,
  scene: null, // The overview's `id`, `size`, `tiles` and `colours`.
  view: { zoom: 1, x: 0.5, y: 0.5, pointed: null, byCaption: null }, // Its centre is in fractions of the scene.
  editor: { item: null },
  trial: { isShown: false, advice: "", results: [] },
  bulk: {},
  files: {},
  export: {},
};

const views = [];

/** Adds a view, which must not call `update` as it draws. */
export const onDraw = (view) => views.push(view);
/** Adds a view that needs a collection. */
export const onDrawCollection = (view) => onDraw(() => state.progress && view());

export function update(changes = {}) {
  Object.assign(state, changes);
  for (const view of views) view();
}

export const patch = (part, changes) => update({ [part]: { ...state[part], ...changes } });

/**
 * Calls `load` whenever `needs()` gives another value, one call at a time. `load` gets a function that tells whether
 * its answer is still the one that is needed.
 */
export function follow(needs, load) {
  let loaded, isRunning = false;
  const key = () => JSON.stringify([needs(), state.reconnections]);
  onDrawCollection(async () => {
    if (isRunning || key() === loaded) return;
    isRunning = true;
    await null; // Every view draws first.
    try {
      while (key() !== loaded) {
        const own = (loaded = key());
        await load(() => own === key());
      }
    } finally {
      isRunning = false;
    }
  });
}

/** Takes in items from the server. An answer that was overtaken by a later change is dropped. */
export function remember(...items) {
  for (const item of items) if (!(state.items.get(item.id)?.revision > item.revision)) state.items.set(item.id, item);
  update();
}

// What must outlast a reload is kept in the tab, under the collection's id.
export const recall = (name) => JSON.parse(sessionStorage.getItem(`${state.about.collection.id} ${name}`));

export function keep(name, value) {
  try {
    sessionStorage.setItem(`${state.about.collection.id} ${name}`, JSON.stringify(value));
  } catch {
    sessionStorage.removeItem(`${state.about.collection.id} ${name}`); // It is full, and the old value is wrong.
  }
}
