// All that the page knows. A value here is replaced and never changed, so `===` tells what is new.

export const store = {
  address: null, // what the URL asks for
  searches: null, // a page of the store's searches
  offset: 0, // of that page
  search: null, // the one that is open
  missing: null, // why there is none
  trials: [], // by id
  hops: null, // { items, events }, the latter being how many the search had by then
  histories: new Map(), // by a trial's id: { epochs, history }
  steps: new Map(), // by a trial's id: { plottedAt, points }
  importances: null, // { metric, mode, shares, epochs, freshUntil }
  live: true,
  dark: null, // set when the colour scheme changes, so that the plots are painted again
  trouble: null, // why the latest request failed
};

const listeners = [];

export const onChange = (listener) => listeners.push(listener);

export function update(changes) {
  Object.assign(store, changes);
  for (const listener of listeners) listener(changes);
}
