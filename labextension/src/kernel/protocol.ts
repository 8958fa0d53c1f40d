/** The messages on the comm. The other end is gpukit/notebook/lab/link.py. */
import { IOddPart } from '../elements';

export const PROTOCOL = 1;
export const TARGET = 'gpukit';

export interface IStatus {
  /** "cuda", "mps", "xpu" or "cpu"; null until torch is imported. */
  device: string | null;
  gpus: number;
  simulated: boolean;
  /** A failure of gpukit's own since the last cell, which was kept out of the outputs. */
  fault: string | null;
}

/** Checksums of the cells that a fix edits, by cell id. */
export type Stamps = Partial<Record<string, number>>;

export interface IRawProblem {
  id: number;
  report: unknown;
  /** The cell whose run drew the report, and that run's count. */
  cellId: string | null;
  count: number | null;
  /** Whether the report is also among that cell's outputs. */
  stored: boolean;
  stamps: Stamps;
}

export interface IRow {
  name: string;
  devices: string[];
  details: string[];
  size: string;
  expandable: boolean;
}

export interface IVariable extends IRow {
  category: 'tensor' | 'module' | 'optimizer' | 'loader' | 'other';
  type: string;
  /** Why it was not looked at in full. */
  note?: string;
  /** For a mixed object: where most of it is, and what is not there. */
  main?: string;
  odd?: IOddPart[];
  moreOdd?: number;
}

export interface IPart extends IRow {
  step: string;
  isOdd: boolean;
  holdsOdd: boolean;
}

/** `from` is empty for a new variable. */
export interface IMove {
  name: string;
  from: string[];
  to: string[];
}

export interface IMemory {
  device: string;
  name: string;
  fraction: number;
  text: string;
}

export interface IInventory {
  type: 'inventory';
  /** `rows` are all there are, not just those that changed. */
  whole: boolean;
  /** The first update since something ran. */
  fresh: boolean;
  rows: IVariable[];
  removed: string[];
  /** How many variables are still to be looked at: ask for `more`. */
  pending: number;
  moves: IMove[];
  moreMoves: number;
  memory?: IMemory[];
}

/** What a kernel says. Every page hears all of it; `viewer` names the one that asked. */
export type News =
  | { type: 'hello'; opener: string }
  | { type: 'bye' }
  | { type: 'state'; status: IStatus; problems: IRawProblem[] }
  | IInventory
  | { type: 'children'; viewer: string; path: string[]; rows: IPart[]; more: number }
  | { type: 'switched'; viewer: string; on: boolean; refusal: string | null };

export type Request =
  | { type: 'watch'; on: boolean }
  | { type: 'more' }
  | { type: 'children'; path: string[]; limit: number }
  | { type: 'simulate'; on: boolean };
