(() => {
  const table = document.getElementById("tree");
  const body = table.tBodies[0];
  const top = { children: [] };
  const path = [top];
  const rows = [...body.rows];
  rows.forEach((row, order) => {
    const depth = Number(row.dataset.depth);
    const node = { row, order, children: [], open: depth < (rows.length > 40 ? 2 : 9) };
    path[depth].children.push(node);
    path[depth + 1] = node;
    node.toggle = document.createElement("button");
    node.toggle.style.marginLeft = `${depth}em`;
    node.toggle.setAttribute("aria-label", "fold or unfold");
    node.toggle.onclick = () => {
      node.open = !node.open;
      draw();
      node.toggle.focus();
    };
    row.cells[0].prepend(node.toggle);
  });

  let column = 0;
  let sign = 1;
  const key = (node) => {
    const cell = node.row.cells[column];
    if (column === 0) return node.order;
    return "v" in cell.dataset ? -Number(cell.dataset.v) : cell.textContent;
  };
  const compare = (a, b) => sign * (key(a) < key(b) ? -1 : key(a) > key(b) ? 1 : 0);

  function draw(parent = top, visible = true) {
    for (const node of parent.children.sort(compare)) {
      node.row.hidden = !visible;
      node.toggle.disabled = !node.children.length;
      node.toggle.setAttribute("aria-expanded", node.open);
      body.append(node.row);
      draw(node, visible && node.open);
    }
  }

  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, index) => {
    heading.onclick = () => {
      sign = index === column ? -sign : 1;
      column = index;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 === index > 1 ? "descending" : "ascending");
      draw();
    };
  });
  draw();
})();
