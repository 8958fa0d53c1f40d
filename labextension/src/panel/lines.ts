/** The panel's tree as the flat list of lines that are in view. */
import { keyOf, KernelModel } from '../kernel/model';
import { IPart, IVariable } from '../kernel/protocol';

export const PAGE = 100;
export const MIXED = 'Mixed devices';
export const UNPLACED = 'No tensors held';

/** What the reader has opened, closed and asked for more of, by key. */
export interface IView {
  filter: string;
  open: Map<string, boolean>;
  limits: Map<string, number>;
}

export type Line = {
  key: string;
  level: number;
  /** Undefined when there is nothing below it. */
  open?: boolean;
} & (
  | { kind: 'group'; title: string; count: number }
  | { kind: 'variable'; row: IVariable }
  | { kind: 'part'; row: IPart; main: string | undefined }
  | { kind: 'more'; owner: string; count: number }
  | { kind: 'loading' }
);

const CATEGORIES = ['module', 'optimizer', 'loader', 'tensor', 'other'];
const byName = new Intl.Collator('en', { numeric: true }).compare;

function groupOf({ devices }: IVariable): string {
  return devices.length > 1 ? MIXED : (devices[0] ?? UNPLACED);
}

function rank(title: string): number {
  return title === MIXED ? -2 : ['cpu', 'meta', UNPLACED].indexOf(title);
}

/** The variables that match every word of the filter, in groups: mixed ones, then accelerators, then the CPU. */
export function groupsOf(variables: Iterable<IVariable>, filter: string): [string, IVariable[]][] {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const groups = new Map<string, IVariable[]>();
  for (const row of variables) {
    const title = groupOf(row);
    const about = words.length ? [row.name, row.type, row.category, ...row.devices, ...row.details] : [];
    const text = [...about, title === MIXED ? 'mixed' : ''].join(' ').toLowerCase();
    if (words.every(word => text.includes(word))) {
      const members = groups.get(title) ?? [];
      groups.set(title, members);
      members.push(row);
    }
  }
  const order = (row: IVariable) => CATEGORIES.indexOf(row.category);
  groups.forEach(rows => rows.sort((one, other) => order(one) - order(other) || byName(one.name, other.name)));
  return [...groups].sort(([one], [other]) => rank(one) - rank(other) || byName(one, other));
}

/** Also returns the levels that are open, with how many parts of each are wanted. */
export function linesOf(
  groups: [string, IVariable[]][],
  levels: KernelModel['levels'],
  view: IView
): { lines: Line[]; wanted: [string[], number][] } {
  const lines: Line[] = [];
  const wanted: [string[], number][] = [];
  const addMore = (owner: string, level: number, count: number) =>
    count > 0 && lines.push({ kind: 'more', key: `more ${owner}`, level, owner, count });

  function addParts(path: string[], main: string | undefined): void {
    const owner = keyOf(path);
    const level = path.length + 2;
    const known = levels.get(owner);
    wanted.push([path, view.limits.get(owner) ?? PAGE]);
    if (!known) {
      lines.push({ kind: 'loading', key: `loading ${owner}`, level });
      return;
    }
    // Two keys of a dict can be written alike; the kernel finds only the first.
    for (const row of new Map(known.rows.map(row => [row.step, row])).values()) {
      const key = keyOf([...path, row.step]);
      const open = row.expandable ? (view.open.get(key) ?? row.holdsOdd) : undefined;
      lines.push({ kind: 'part', key, level, open, row, main });
      if (open) {
        addParts([...path, row.step], main);
      }
    }
    addMore(owner, level, known.more);
  }

  for (const [title, rows] of groups) {
    const groupOpen = view.open.get(title) ?? true;
    lines.push({ kind: 'group', key: title, level: 1, open: groupOpen, title, count: rows.length });
    const shown = groupOpen ? rows.slice(0, view.limits.get(title) ?? PAGE) : [];
    for (const row of shown) {
      const key = keyOf([row.name]);
      const open = row.expandable ? (view.open.get(key) ?? false) : undefined;
      lines.push({ kind: 'variable', key, level: 2, open, row });
      if (open) {
        addParts([row.name], row.main);
      }
    }
    addMore(title, 2, groupOpen ? rows.length - shown.length : 0);
  }
  return { lines, wanted };
}
