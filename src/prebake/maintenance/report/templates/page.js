const control = (id) => document.getElementById(id);
const cards = [...document.querySelectorAll(".card")].map((card) => ({
  card,
  buckets: card.dataset.bucket.split(" "),
  text: [...card.querySelectorAll(".id, .facts, .caption, .flag")].map((part) => part.textContent).join(" ").toLowerCase(),
}));

function update() {
  const words = control("text").value.toLowerCase().split(/\s+/);
  const bucket = control("bucket").value;
  const split = control("split").value;
  let count = 0;
  for (const { card, buckets, text } of cards) {
    card.hidden = !(
      words.every((word) => text.includes(word)) &&
      (!bucket || buckets.includes(bucket)) &&
      (!split || card.dataset.split === split) &&
      (!control("flagged").checked || "flagged" in card.dataset)
    );
    if (!card.hidden) count += buckets.filter((own) => !bucket || own === bucket).length;
  }
  control("count").textContent = count;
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
