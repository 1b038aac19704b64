const control = (id) => document.getElementById(id);
const cards = [...document.querySelectorAll(".card")].map((card) => ({
  card,
  box: card.querySelector(".mark input"),
  pattern: card.dataset.pattern,
  buckets: card.dataset.bucket.split(" "),
  text: [...card.querySelectorAll(".id, .facts, .caption, .flag")].map((part) => part.textContent).join(" ").toLowerCase(),
}));
// By pattern, which the clips of one video share.
const marked = new Set();

function update() {
  const words = control("text").value.toLowerCase().split(/\s+/);
  const bucket = control("bucket").value;
  const split = control("split").value;
  let count = 0;
  for (const { card, pattern, buckets, text } of cards) {
    card.hidden = !(
      words.every((word) => text.includes(word)) &&
      (!bucket || buckets.includes(bucket)) &&
      (!split || card.dataset.split === split) &&
      (!control("flagged").checked || "flagged" in card.dataset) &&
      (!control("only-marked").checked || marked.has(pattern))
    );
    if (!card.hidden) count += buckets.filter((own) => !bucket || own === bucket).length;
  }
  control("count").textContent = count;
  document.body.classList.toggle("bare", !control("masks").checked);
  for (const line of document.querySelectorAll("button.line")) {
    line.setAttribute("aria-pressed", line.dataset.bucket === bucket);
  }
}

function showMarks() {
  const videos = new Set();
  for (const { card, box, pattern } of cards) {
    box.checked = marked.has(pattern);
    card.classList.toggle("marked", box.checked);
    if (box.checked && "chunk" in card.dataset) videos.add(pattern);
  }
  let words = marked.size ? `${marked.size} marked` : "Click a picture to mark it for leaving out";
  if (videos.size) {
    words += videos.size === 1 ? " (1 video, with all its clips)" : ` (${videos.size} videos, with all their clips)`;
  }
  control("marked").textContent = words;
  control("save").disabled = control("clear").disabled = !marked.size;
}

function toggleMark(pattern) {
  if (!marked.delete(pattern)) marked.add(pattern);
  // The filters are left alone, so that a card does not vanish from under the pointer or the keyboard.
  showMarks();
}

function saveMarks() {
  const patterns = new Set(cards.map(({ pattern }) => pattern).filter((pattern) => marked.has(pattern)));
  const lines = ["# Marked in a prebake report. One pattern a line, for --exclude-from.", ...patterns];
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([lines.join("\n") + "\n"], { type: "text/plain;charset=utf-8" }));
  link.download = control("save").dataset.name;
  link.click();
}

for (const { card, box, pattern } of cards) {
  box.addEventListener("change", () => toggleMark(pattern));
  card.querySelector(".stage")?.addEventListener("click", () => toggleMark(pattern));
}
control("save").addEventListener("click", saveMarks);
control("clear").addEventListener("click", () => {
  marked.clear();
  control("only-marked").checked = false;
  showMarks();
  update();
});
document.querySelector(".filters").addEventListener("input", update);
for (const line of document.querySelectorAll("button.line")) {
  line.addEventListener("click", () => {
    control("bucket").value = control("bucket").value === line.dataset.bucket ? "" : line.dataset.bucket;
    update();
  });
}
showMarks();
update();
