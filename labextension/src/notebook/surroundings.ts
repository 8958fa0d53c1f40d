/** What a report can do in the place where it is shown. */
import { JupyterFrontEnd } from '@jupyterlab/application';
import { ISessionContextDialogs } from '@jupyterlab/apputils';
import { Cell } from '@jupyterlab/cells';
import { PathExt } from '@jupyterlab/coreutils';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';

import { homeOf, IPlace, isInFile } from '../report/schema';
import { openFile } from './files';
import { findCell, revealCell } from './places';

export interface ISurroundings {
  /** Undefined in a console, or in an output's own tab. */
  panel: NotebookPanel | undefined;
  /** The cell that shows the report. */
  cell(): Cell | undefined;
  /** Go to a place. Returns the reason if it cannot. */
  reveal(place: IPlace): Promise<string | undefined>;
  run(cells: Cell[]): void;
}

function lineage(widget: Widget | null): Widget[] {
  return widget ? [widget, ...lineage(widget.parent)] : [];
}

export function surroundingsOf(
  app: JupyterFrontEnd,
  dialogs: ISessionContextDialogs | null,
  widget: Widget
): ISurroundings {
  const panel = lineage(widget).find(each => each instanceof NotebookPanel);
  return {
    panel,
    cell: () => lineage(widget).find(each => each instanceof Cell),
    async reveal(place) {
      if (isInFile(place)) {
        return openFile(app, place, PathExt.dirname(panel?.context.path ?? ''));
      }
      const cell = panel && findCell(panel.content, place);
      if (!cell) {
        return panel
          ? `Cannot go there: ${homeOf(place)} is no longer in this notebook.`
          : 'Links work only in a notebook.';
      }
      await revealCell(panel.content, cell, place);
    },
    run(cells) {
      if (panel) {
        void NotebookActions.runCells(panel.content, cells, panel.sessionContext, dialogs ?? undefined);
      }
    }
  };
}
