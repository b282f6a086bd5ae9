// The filter's language: terms such as `lr>0.01 width=8,16 running`, all of which must hold.

import { score, short } from "../format.js";
import { standing } from "./fields.js";

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const listOf = (item) => String.raw`\[(?:${item}|[^[\]])*\]`;
const LIST = listOf(listOf(String.raw`\[[^[\]]*\]`)); // up to three deep
const STATUSES = ["pending", "running", "waiting", "paused", "completed", "stopped", "failed"];
const NAME = String.raw`${QUOTED}|[^\s<>=!"]+`;
// A status is a term of its own in `width=8, failed`, and a value in `status=stopped, failed`.
const STATUS_TERM = String.raw`(?<!\bstatus\s*[!=]?=[a-z\s,]*)(?:${STATUSES.join("|")})(?![^\s,])`;
// A comma with spaces parts two values, unless another term follows.
const COMMA = String.raw`\s*,\s*(?!\s|(?:${NAME})\s*[<>=!]|${STATUS_TERM})`;
const TERM = new RegExp(
  String.raw`(?<name>${NAME})(?:\s*(?<operator>[<>!=]=|[<>=])\s*(?<values>(?:${QUOTED}|${LIST}|${COMMA}|[^\s,])*),?)?|\S+`,
  "g",
);
const VALUE = new RegExp(`${QUOTED}|${LIST}|[^,\\s]+`, "g");
const FLOAT32_ERROR = 2 ** -22;
const ORDERS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

const unquoted = (text) => (/^".*"$/.test(text) ? text.slice(1, -1).replace(/\\(.)/g, "$1") : text);

export const quoted = (text) =>
  /^[\w.+-]+$/.test(text) ? text : `"${text.replace(/["\\]/g, "\\$&")}"`;

class Unclear extends Error {}

// { passes(trial), problem }. A term that is not understood is left out, and `problem` says why.
export function filterOf(text, fields) {
  const [tests, problems] = [[], []];
  for (const term of text.matchAll(TERM)) {
    try {
      tests.push(testOf(term.groups, fields));
    } catch (error) {
      if (!(error instanceof Unclear)) throw error;
      problems.push(`“${term[0]}” is left out: ${error.message}`);
    }
  }
  return { passes: (trial) => tests.every((test) => test(trial)), problem: problems[0] };
}

// The filter, with `terms` in place of those that it had about this field.
export function withTerms(text, field, terms) {
  const isAbout = ({ groups }) => groups.operator && unquoted(groups.name) === field.name;
  const others = [...text.matchAll(TERM)].filter((term) => !isAbout(term)).map(([term]) => term);
  return [...others, ...terms.map((term) => quoted(field.name) + term)].join(" ");
}

function testOf({ name, operator, values }, fields) {
  if (!name) throw new Unclear("write a term as in lr>0.01 or width=8.");
  if (!operator) return wordTest(unquoted(name).toLowerCase());
  const field = fields.get(unquoted(name));
  if (!field) throw new Unclear(`the names are ${[...fields.keys()].join(", ")}.`);
  if (operator in ORDERS) {
    const limit = parseNumber(values);
    if (Number.isNaN(limit)) throw new Unclear(`${operator} needs a number.`);
    // A framework's 83 of 100 is 0.829999983, and counts as 0.83.
    const slack = field.isMeasured ? Math.abs(limit) * FLOAT32_ERROR : 0;
    const near = (value) => !Number.isInteger(value) && Math.abs(value - limit) <= slack;
    const holds = (value) => ORDERS[operator](near(value) ? limit : value, limit);
    return (trial) => typeof field.of(trial) === "number" && holds(field.of(trial));
  }
  const tests = values.match(VALUE)?.map(equalityTest);
  if (!tests) throw new Unclear(`${operator} needs a value.`);
  return (trial) =>
    field.of(trial) !== undefined &&
    tests.some((test) => test(field.of(trial))) !== (operator === "!=");
}

const parseNumber = (text) => (text.trim() ? Number(text) : NaN);

// A number equals its exact value, and also the rounded one that the table shows.
function equalityTest(written) {
  const text = (
    written.startsWith("[") ? written.replace(/,\s+/g, ",") : unquoted(written)
  ).toLowerCase();
  const number = parseNumber(text);
  return (value) =>
    typeof value === "number"
      ? [value, short(value), score(value)].map(Number).includes(number)
      : short(value).toLowerCase() === text || (value === null && text === "none");
}

function wordTest(word) {
  if (/^\d+$/.test(word)) return (trial) => trial.id === Number(word);
  if (STATUSES.includes(word)) return (trial) => standing(trial) === word;
  const texts = (trial) => [
    standing(trial),
    trial.cause ?? "",
    ...[...trial.flat.values()].map(short),
  ];
  return (trial) => texts(trial).some((text) => text.toLowerCase().includes(word));
}
