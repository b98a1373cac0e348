// Gives line charts, timelines and flame graphs their ticks, their readout and their zoom.
(() => {
  const digits = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
  const UNITS = {
    ms: (top) => (top >= 999.5 ? [1000, "s"] : top >= 0.1 ? [1, "ms"] : [0.001, "µs"]),
    bytes: (top) => {
      const power = Math.max(0, Math.min(4, Math.floor(Math.log2(top) / 10)));
      return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB"][power]];
    },
  };
  const inWords = (value, kind) => {
    const [size, name] = UNITS[kind](value);
    return `${kind === "bytes" && size > 1 ? (value / size).toFixed(1) : digits(value / size)} ${name}`;
  };

  // At most `most` multiples of 1, 2 or 5 times a power of ten.
  function roundTicks(from, to, most, least = 0) {
    const rough = Math.max((to - from) / most, least, 1e-9);
    const power = 10 ** Math.floor(Math.log10(rough));
    const gap = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
    const first = Math.ceil(from / gap);
    const length = Math.max(0, Math.floor(to / gap) - first + 1);
    return Array.from({ length }, (_, n) => Number(((first + n) * gap).toPrecision(12)));
  }

  function drawTicks(box, side, from, to, most, [size, name], least) {
    box.replaceChildren(...roundTicks(from / size, to / size, most, least).map((value) => {
      const tick = document.createElement("span");
      tick.textContent = `${value.toLocaleString("en", { maximumFractionDigits: 6 })} ${name}`.trim();
      tick.style[side] = `${(100 * (value * size - from)) / (to - from)}%`;
      return tick;
    }));
  }

  // `chart` has a `span`, its `narrowest` view, draw(from, to), show(item), nearest(event), `first`,
  // around(item) for the items that the arrow keys move through, and maybe `keys` of its own.
  // An item has an `x`, and maybe a `length` around that.
  function explore(figure, chart) {
    const area = figure.querySelector(".area");
    const band = area.appendChild(Object.assign(document.createElement("b"), { className: "band" }));
    let [from, to, current, pressed] = [0, chart.span, null, null];
    const share = (event) => {
      const box = area.getBoundingClientRect();
      return Math.min(1, Math.max(0, (event.clientX - box.left) / box.width));
    };
    const view = (left, width) => {
      width = Math.min(chart.span, Math.max(width, chart.narrowest));
      from = Math.min(Math.max(0, left), chart.span - width);
      to = from + width;
      chart.draw(from, to, Math.max(2, Math.floor(area.clientWidth / 70)));
      if (current) chart.show(current);
    };
    const zoom = (factor) => {
      const centre = current && current.x >= from && current.x <= to ? current.x : (from + to) / 2;
      view(centre - ((to - from) * factor) / 2, (to - from) * factor);
    };
    const select = (item) => {
      if (!item) return;
      current = item;
      const half = (item.length ?? 0) / 2;
      if (item.x + half < from || item.x - half > to) view(item.x - (to - from) / 2, to - from);
      chart.show(item);
    };
    const move = (by) => {
      const items = chart.around(current ?? chart.first);
      select(items[Math.min(items.length - 1, Math.max(0, items.indexOf(current) + by))]);
    };
    const frame = (item, times) => {
      current = item;
      view(item.x - (times * item.length) / 2, times * item.length);
    };
    const keys = {
      "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), Escape: () => view(0, chart.span),
      ArrowLeft: () => move(-1), ArrowRight: () => move(1), PageUp: () => move(-20), PageDown: () => move(20),
      Home: () => move(-Infinity), End: () => move(Infinity), ArrowUp: () => select(chart.first),
      ...chart.keys?.({ select, frame, current: () => current ?? chart.first }),
    };
    figure.querySelectorAll(".zoom button").forEach((button, n) => (button.onclick = keys[["+", "-", "Escape"][n]]));
    area.ondblclick = keys.Escape;
    area.onfocus = () => pressed === null && select(current ?? chart.first);
    area.onkeydown = (event) => {
      if (!(event.key in keys) || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      keys[event.key]();
    };
    area.onpointerdown = (event) => {
      pressed = share(event);
      select(chart.nearest(event));
      area.setPointerCapture(event.pointerId);
    };
    area.onpointermove = (event) => {
      if (pressed === null) return select(chart.nearest(event));
      band.style.left = `${100 * Math.min(pressed, share(event))}%`;
      band.style.width = `${100 * Math.abs(pressed - share(event))}%`;
    };
    area.onpointerup = area.onpointercancel = (event) => {
      const dragged = pressed === null || event.type !== "pointerup" ? 0 : Math.abs(pressed - share(event));
      if (dragged * area.clientWidth > 10) view(from + (to - from) * Math.min(pressed, share(event)), (to - from) * dragged);
      [pressed, band.style.width] = [null, 0];
    };
    const reset = () => {
      current = null;
      view(0, chart.span);
    };
    reset();
    new ResizeObserver(() => view(from, to - from)).observe(area);
    return { reset, frame };
  }

  function plot(figure) {
    const [svg, cursor, area] = ["svg", ".cursor", ".area"].map((name) => figure.querySelector(name));
    const { unit, axis } = figure.dataset;
    const items = JSON.parse(figure.dataset.marks).map(([x, y, where, mean]) => ({ x, y, where, mean }));
    const first = items.reduce((a, b) => (b.y > a.y ? b : a));
    let [from, to, top] = [0, 1, 1];
    const place = (item) => [(item.x - from) / (to - from), item.y / top];
    explore(figure, {
      span: Number(figure.dataset.span) || 1,
      narrowest: 4,
      around: () => items,
      first,
      draw(left, right, most) {
        const seen = items.filter((item) => item.x >= left && item.x <= right);
        [from, to, top] = [left, right, 1.05 * (Math.max(0, ...seen.map((item) => item.y)) || first.y || 1)];
        const height = top / (first.y || 1);
        svg.setAttribute("viewBox", `${from} ${-height} ${to - from} ${height}`);
        drawTicks(figure.querySelector(".ticks"), "bottom", 0, top, 5, UNITS[unit](top));
        drawTicks(figure.querySelector(".axis"), "left", from, to, most, [1, ""], 1);
        figure.querySelector(".axis").dataset.name = axis;
      },
      show(item) {
        const [x, y] = place(item);
        Object.assign(cursor.style, { left: `${100 * x}%`, bottom: `${100 * y}%` });
        cursor.hidden = x < 0 || x > 1;
        const mean = item.mean ? `, the slowest of a stretch whose mean is ${inWords(item.mean, unit)}` : "";
        figure.querySelector("output").textContent = `${item.where}: ${inWords(item.y, unit)}${mean}`;
      },
      // Height counts for less, but enough that a thin spike can be hit.
      nearest(event) {
        const box = area.getBoundingClientRect();
        const distance = (item) => {
          const [x, y] = place(item);
          if (x < 0 || x > 1) return Infinity;
          return Math.abs(box.left + x * box.width - event.clientX) + 0.15 * Math.abs(box.bottom - y * box.height - event.clientY);
        };
        return items.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      },
    });
  }

{% include "lanes.js" %}

  for (const figure of document.querySelectorAll(".page .plot:not(.ready), .page .lanes:not(.ready)")) {
    figure.classList.add("ready");
    (figure.matches(".plot") ? plot : lanes)(figure);
  }
})();
