// Stacked bars over a table of their parts.

import { element } from "./dom.js";

function coloured(node, colour) {
  node.style.setProperty("--colour", `var(--${colour})`);
  return node;
}

// Each part has a name, a theme colour and a value for each column.
export function bar(parts, column) {
  const total = parts.reduce((sum, part) => sum + part.values[column], 0);
  const pieces = parts
    .filter((part) => part.values[column] > 0)
    .map((part) => {
      const piece = coloured(element("span", { title: part.name }), part.colour);
      piece.style.width = `${(100 * part.values[column]) / total}%`;
      return piece;
    });
  return element("div", { className: "bar" }, pieces);
}

export const labelledBars = (columns, parts) =>
  columns.map((name, column) => element("div", { className: "bar-row" }, [name, bar(parts, column)]));

export function legend(columns, parts, format, footer = []) {
  const row = ({ name, values }) => {
    const cells = values.map((value, column) => element("td", {}, [format(value, column)]));
    return element("tr", {}, [element("th", { scope: "row" }, [name]), ...cells]);
  };
  const heads = ["", ...columns].map((name) => element("th", { scope: "col" }, [name]));
  return element("table", { className: "legend" }, [
    element("thead", {}, [element("tr", {}, heads)]),
    element("tbody", {}, parts.map((part) => coloured(row(part), part.colour))),
    element("tfoot", {}, footer.map(row)),
  ]);
}
