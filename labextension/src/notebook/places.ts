/** Finding a report's places in a notebook as it is now. Cells are looked up each time: moving one recreates it. */
import { Cell, CodeCell } from '@jupyterlab/cells';
import { CodeEditor } from '@jupyterlab/codeeditor';
import { Notebook } from '@jupyterlab/notebook';

import { IPlace } from '../report/schema';

export function cellWithId(notebook: Notebook, id: string | null): Cell | undefined {
  return notebook.widgets.find(cell => cell.model.id === id);
}

export function findCell(notebook: Notebook, place: IPlace): Cell | undefined {
  if (place.cellId !== null || place.cell === null) {
    return cellWithId(notebook, place.cellId);
  }
  // It ran before gpukit was loaded, so only its count is known, and an earlier kernel may have used that too.
  const counted = notebook.widgets.filter(cell => cell instanceof CodeCell && cell.model.executionCount === place.cell);
  const likely = counted.filter(cell => holdsLine(cell, place));
  return [likely, counted].find(cells => cells.length === 1)?.[0];
}

function holdsLine(cell: Cell, place: IPlace): boolean {
  return findLine(cell.model.sharedModel.getSource().split('\n'), place) !== null;
}

/** The index of a place's line: where it was, or else the only line that reads the same. */
export function findLine(lines: readonly string[], place: Pick<IPlace, 'line' | 'source'>): number | null {
  if (lines[place.line - 1] === place.source) {
    return place.line - 1;
  }
  const index = lines.indexOf(place.source);
  return index >= 0 && index === lines.lastIndexOf(place.source) ? index : null;
}

/** Put the cursor at the start of a place's code. */
export function putCursor(editor: CodeEditor.IEditor, place: Pick<IPlace, 'line' | 'source'>): void {
  const lines = editor.model.sharedModel.getSource().split(/\r\n?|\n/);
  const line = findLine(lines, place) ?? Math.max(0, Math.min(place.line, lines.length) - 1);
  const position = { line, column: Math.max(0, (lines[line] ?? '').search(/\S/)) };
  editor.focus();
  editor.setCursorPosition(position);
  editor.revealPosition(position);
}

export async function revealCell(notebook: Notebook, cell: Cell, place?: IPlace): Promise<void> {
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell);
  // A later scroll cancels this one, which is no failure.
  await notebook.scrollToItem(notebook.activeCellIndex, place ? 'smart' : 'end').catch(() => undefined);
  await cell.ready;
  if (place && cell.editor) {
    cell.inputHidden = false;
    notebook.mode = 'edit';
    putCursor(cell.editor, place);
  } else {
    notebook.mode = 'command';
    cell.node.focus({ preventScroll: true });
  }
}
