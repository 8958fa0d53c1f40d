/** Marks on the failing line and the origin line. A mark shows while its line reads as it did in the report. */
import { EditorState, Range, StateEffect, StateField } from '@codemirror/state';
import { Decoration, DecorationSet, EditorView } from '@codemirror/view';
import { Cell } from '@jupyterlab/cells';
import { CodeMirrorEditor } from '@jupyterlab/codemirror';

import { printable } from '../elements';
import { IPlace, IReport } from '../report/schema';
import { findLine } from './places';

export interface IMark {
  place: IPlace;
  kind: 'error' | 'warning' | 'origin';
  label: string;
  span?: [number, number] | null;
}

const MARKED_ORIGINS = 4;
const LONGEST_NAME = 24;

export function marksOf({ site, severity, culprits }: IReport): IMark[] {
  const origins = culprits.slice(0, MARKED_ORIGINS).flatMap(({ name, origin }): IMark[] => {
    const label = name.length > LONGEST_NAME ? 'origin' : `origin of ${printable(name)}`;
    return origin ? [{ place: origin, kind: 'origin', label }] : [];
  });
  const label = severity === 'error' ? 'fails here' : 'warning';
  return site ? [{ place: site, kind: severity, label, span: site.span }, ...origins] : origins;
}

const setMarks = StateEffect.define<IMark[]>();

const field = StateField.define<{ marks: IMark[]; drawn: DecorationSet }>({
  create: () => ({ marks: [], drawn: Decoration.none }),
  update(value, transaction) {
    const marks = transaction.effects.find(effect => effect.is(setMarks))?.value ?? value.marks;
    const changed = marks !== value.marks || (transaction.docChanged && marks.length > 0);
    return changed ? { marks, drawn: draw(transaction.state, marks) } : value;
  },
  provide: self => EditorView.decorations.from(self, value => value.drawn)
});

function draw({ doc }: EditorState, marks: IMark[]): DecorationSet {
  const lines = doc.toJSON();
  const ranges: Range<Decoration>[] = [];
  const taken = new Set<number>();
  // A line that is both the failure and an origin is marked as the failure.
  for (const mark of [...marks].sort((one, other) => Number(one.kind === 'origin') - Number(other.kind === 'origin'))) {
    const index = findLine(lines, mark.place);
    if (index === null || taken.has(index)) {
      continue;
    }
    taken.add(index);
    const line = doc.line(index + 1);
    const attributes = { 'data-gpukit-mark': mark.kind, 'data-gpukit-label': mark.label };
    ranges.push(Decoration.line({ attributes }).range(line.from));
    const [start = 0, end = 0] = (mark.span ?? []).map(
      column => Array.from(line.text).slice(0, column).join('').length
    );
    if (start < end) {
      ranges.push(Decoration.mark({ class: 'gpukit-underline' }).range(line.from + start, line.from + end));
    }
  }
  return Decoration.set(ranges, true);
}

export function showMarks(cell: Cell, marks: IMark[]): void {
  if (!(cell.editor instanceof CodeMirrorEditor) || cell.editor.isDisposed) {
    return;
  }
  const view = cell.editor.editor;
  const shown = view.state.field(field, false);
  if (marks.length || shown?.marks.length) {
    if (!shown) {
      cell.editor.injectExtension(field);
    }
    view.dispatch({ effects: setMarks.of(marks) });
  }
}
