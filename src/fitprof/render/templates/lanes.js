  // A part of charts.js: lanes of bars, for a timeline or a flame graph.
  const THINNEST_PX = 3;
  const element = (tag, properties, ...children) => {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  };
  const isGap = (lane) => ["GPU idle", "no operator"].includes(lane.name);

  function inFlameWords(bar) {
    return `${bar.name}: ${inWords(bar.length, "ms")} per step${bar.origin ? `, at ${bar.origin}` : ""}`;
  }

  function inTimelineWords(bar) {
    const [time, from] = [(ms) => inWords(ms, "ms"), bar.start < 0 ? "from before this step" : `from ${inWords(bar.start, "ms")}`];
    const gap = isGap(bar.lane);
    const origin = !bar.origin ? "" : gap || bar.lane.name === "operators" ? ` at ${bar.origin}` : `, from ${bar.origin}`;
    const cause = `the CPU is in ${bar.name}${origin}`;
    if (bar.count > 1) {
      const what = gap ? "gaps" : { communication: "collectives", phase: "phases", loader: "batches" }[bar.lane.name] ?? bar.lane.name;
      const longest = gap ? `In the longest, of ${time(bar.longest)}, ${cause}` : `The longest is ${bar.name}, ${time(bar.longest)}${origin}`;
      return `${bar.count} ${what} take ${time(bar.busy)} of these ${time(bar.length)}, ${from}. ${longest}`;
    }
    if (gap) return `A gap of ${time(bar.length)}, ${from}: ${cause}`;
    return `${bar.name} ${bar.count ? "takes" : "and any short neighbours span"} ${time(bar.length)}, ${from}${origin && `,${origin.replace(/^,/, "")}`}`;
  }

  // Bars too thin to see are summed by pixel, and a pixel is as strong as it is busy.
  function drawLane(lane, from, to, pixels, words) {
    const [scale, busy, colours, drawn] = [pixels / (to - from), new Float32Array(pixels), [], []];
    const add = (colour, left, width, strength) => {
      const box = element("i", { className: `c${colour}` });
      Object.assign(box.style, { left: `${left}px`, width: `${width}px`, opacity: 0.2 + 0.8 * Math.min(1, strength) });
      drawn.push(box);
      return box;
    };
    for (const bar of lane.bars) {
      const [left, right, strength] = [(bar.start - from) * scale, (bar.start + bar.length - from) * scale, bar.busy / bar.length || 1];
      if (right < 0 || left > pixels) continue;
      if (right - left >= THINNEST_PX) {
        const box = Object.assign(add(bar.colour, left, right - left, strength), { title: words(bar) });
        box.classList.toggle("parted", right - left > 4 * THINNEST_PX);
        if (right - left > 24) box.append(element("span", {}, bar.count > 1 ? `${bar.count} short ones` : bar.name));
        if (left < 0) box.style.textIndent = `${6 - left}px`;
        continue;
      }
      for (let x = Math.max(0, Math.floor(left)); x <= right && x < pixels; x++) {
        busy[x] += 1e-6 + strength * (Math.min(right, x + 1) - Math.max(left, x));
        colours[x] = bar.colour;
      }
    }
    busy.forEach((strength, x) => strength && add(colours[x], x, 1, strength));
    lane.box.replaceChildren(...drawn);
  }

  function lanes(figure) {
    const find = (name) => figure.querySelector(name);
    const { texts, views } = JSON.parse(figure.dataset.chart);
    const words = figure.matches(".timeline") ? inTimelineWords : inFlameWords;
    const hint = find("output").textContent;
    for (const view of views) {
      for (const lane of view.lanes) {
        lane.bars = lane.bars.map(([start, length, colour, name, origin, count, busy = length, longest = length]) => (
          { view, lane, start, length, x: start + length / 2, colour, name: texts[name], origin: texts[origin], count, busy, longest }
        ));
      }
    }
    const mark = element("b", { className: "chosen", hidden: true });
    let [shown, from, to] = [null, 0, 1];
    const closest = (lane, x) => {
      const distance = (bar) => Math.max(0, Math.abs(bar.x - x) - bar.length / 2);
      return lane?.bars.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    };
    const chart = {
      around: (bar) => bar.lane.bars,
      keys({ select, frame, current }) {
        const beside = (by) => () => select(closest(shown.lanes[shown.lanes.indexOf(current().lane) + by], current().x));
        return { ArrowUp: beside(-1), ArrowDown: beside(1), Enter: () => frame(current(), 1) };
      },
      draw(left, right, most) {
        [from, to] = [left, right];
        for (const lane of shown.lanes) drawLane(lane, from, to, find(".area").clientWidth, words);
        drawTicks(find(".axis"), "left", from, to, most, UNITS.ms(to));
      },
      show(bar) {
        const [left, width] = [(100 * (bar.start - from)) / (to - from), (100 * bar.length) / (to - from)];
        Object.assign(mark.style, { left: `${left}%`, width: `${width}%`, top: `${bar.lane.box.offsetTop}px` });
        mark.hidden = false;
        find("output").textContent = words(bar);
      },
      nearest(event) {
        const box = find(".area").getBoundingClientRect();
        const lane = shown.lanes.findLast((each) => each.box.offsetTop <= event.clientY - box.top);
        return closest(lane, from + ((to - from) * (event.clientX - box.left)) / box.width);
      },
    };

    const [ofTrace, ofStep] = [find(".of-trace"), find(".of-step")];
    const fill = (menu, names, chosen) => {
      if (!menu) return;
      menu.replaceChildren(...[...new Set(names)].map((name) => new Option(name, name, false, name === chosen)));
      menu.parentElement.hidden = menu.length < 2;
    };
    const siblings = () => views.filter((view) => view.trace === shown.trace);
    const load = (view) => {
      shown = view;
      for (const lane of view.lanes) lane.box = element("div", { className: "bar thin" });
      find(".track").replaceChildren(...view.lanes.map((lane) => lane.box), mark);
      find(".names")?.replaceChildren(...view.lanes.map((lane) => element("span", {}, lane.name)));
      [find("h3 .muted").textContent, find("output").textContent, mark.hidden] = [view.caption, hint, true];
      Object.assign(chart, { span: view.span || 1, narrowest: Math.min(view.span / 200, 0.05), first: view.lanes[0].bars[0] });
      fill(ofTrace, views.map((each) => each.trace), view.trace);
      fill(ofStep, siblings().map((each) => each.step), view.step);
    };
    load(views.find((view) => view.first) ?? views[0]);
    const { reset, frame } = explore(figure, chart);
    if (!ofStep) return;
    ofTrace.onchange = ofStep.onchange = () => {
      const own = views.filter((view) => view.trace === ofTrace.value);
      load(own.find((view) => view.step === ofStep.value) ?? own[0]);
      reset();
    };
    const named = (name) => (lane) => lane.name === name;
    const has = (test) => views.some((view) => view.lanes.some(test));
    const work = has(named("kernels")) ? ["kernel", named("kernels")] : ["operator", named("operators")];
    for (const [what, test] of [work, ["collective", named("communication")], ["gap", isGap]]) {
      const jump = () => {
        const bars = siblings().flatMap((view) => view.lanes.filter(test).flatMap((lane) => lane.bars));
        if (!bars.length) return;
        const longest = bars.reduce((a, b) => (b.longest > a.longest ? b : a));
        load(longest.view);
        frame(longest, 3);
      };
      if (has(test)) find(".tools").append(element("button", { onclick: jump }, `Longest ${what}`));
    }
  }
