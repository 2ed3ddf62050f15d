// Shows the photographs of a cell of the confusion matrix. Names are set as text, never as markup.
const { classes, cells, samples } = JSON.parse(document.getElementById("data").textContent);
const matrix = document.getElementById("matrix");
const sample = document.getElementById("sample");

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function title(place) {
  const [label, guess, count] = cells[place];
  return `${classes[label]}, ${label === guess ? "recognised" : `taken for ${classes[guess]}`}: ${count}`;
}

matrix.addEventListener("pointerover", ({ target }) => {
  if (target.dataset.cell && !target.firstChild) {
    target.appendChild(document.createElementNS(matrix.namespaceURI, "title")).textContent = title(target.dataset.cell);
  }
});

matrix.addEventListener("click", ({ target }) => {
  if (!target.dataset.cell) return;
  matrix.querySelector(".chosen")?.classList.remove("chosen");
  target.classList.add("chosen");
  sample.replaceChildren();
  add(sample, "h3", { textContent: title(target.dataset.cell) });
  const row = add(sample, "div", { className: "row" });
  for (const [path, probability, picture] of samples[target.dataset.cell]) {
    const figure = add(row, "figure", { style: "width:124px" });
    if (picture) add(figure, "img", { src: picture, alt: "" });
    add(add(figure, "figcaption", { textContent: `${probability} ` }), "code", { textContent: path });
  }
  sample.scrollIntoView({ block: "nearest" });
});
