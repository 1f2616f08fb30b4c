// Rewrite each query on its way to the theme's search worker. The box keeps what the reader typed.
{
  const QUERY = 2; // The theme's number for a message that holds a query.
  // The "how" and "a" of a question would outweigh its subject.
  const SMALL_WORDS = /^(a|an|and|can|do|does|for|from|how|i|in|is|it|my|of|on|the|to|what|with)$/i;

  const rewrite = (query) => {
    const words = query
      // The search reads a leading dash as "leave this word out", so that --tile would find nothing.
      .replace(/(^|\s)--(?=\w)/g, "$1")
      // The index splits "fine-tune" and "fine-tuning" at the hyphen.
      .replace(/\bfine[- ]?tun\w*/gi, "fine tun")
      .split(/\s+/)
      .filter(Boolean);
    const subject = words.filter((word) => !SMALL_WORDS.test(word));
    const kept = subject.length ? subject : words;
    // Only the last word may be unfinished. A weight makes the others exact, so that "train" is not also "train_cfg".
    return kept.map((word, index) => (index < kept.length - 1 && /^\w+$/.test(word) ? `${word}^1` : word)).join(" ");
  };

  const post = Worker.prototype.postMessage;
  Worker.prototype.postMessage = function (message) {
    post.call(this, message.type === QUERY ? { ...message, data: rewrite(message.data) } : message);
  };
}
