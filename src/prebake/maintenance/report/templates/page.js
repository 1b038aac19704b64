const control = (id) => document.getElementById(id);
const cards = [...document.querySelectorAll(".card")].map((card) => ({
  card,
  text: [...card.querySelectorAll(".id, .facts, .caption, .flag")].map((part) => part.textContent).join(" ").toLowerCase(),
}));

function update() {
  const words = control("text").value.toLowerCase().split(/\s+/);
  const bucket = control("bucket").value;
  const split = control("split").value;
  for (const { card, text } of cards) {
    card.hidden = !(
      words.every((word) => text.includes(word)) &&
      (!bucket || card.dataset.bucket === bucket) &&
      (!split || card.dataset.split === split) &&
      (!control("flagged").checked || "flagged" in card.dataset)
    );
  }
  control("count").textContent = cards.filter(({ card }) => !card.hidden).length;
  document.body.classList.toggle("bare", !control("masks").checked);
  for (const line of document.querySelectorAll("button.line")) {
    line.setAttribute("aria-pressed", line.dataset.bucket === bucket);
  }
}

document.querySelector(".filters").addEventListener("input", update);
for (const line of document.querySelectorAll("button.line")) {
  line.addEventListener("click", () => {
    control("bucket").value = control("bucket").value === line.dataset.bucket ? "" : line.dataset.bucket;
    update();
  });
}
update();
