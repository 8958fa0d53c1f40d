/** gpukit's presence in one notebook: its kernel's model, and the marks, badges and warnings in its cells. */
import { Cell, CodeCell } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { ReactWidget } from '@jupyterlab/ui-components';
import { Signal } from '@lumino/signaling';
import { PanelLayout, Widget } from '@lumino/widgets';
import React from 'react';

import { IProblem, KernelModel } from '../kernel/model';
import { ReportView } from '../report/view';
import { marksOf, showMarks } from './marks';
import { captionOutputs } from './outputs';
import { cellWithId, findCell, revealCell } from './places';
import { ISurroundings } from './surroundings';

export interface IOptions {
  autoLoad: () => boolean;
  foldTracebacks: () => boolean;
  surroundingsOf: (widget: Widget) => ISurroundings;
  /** Say something to a screen reader. */
  announce: (text: string) => void;
}

/** Reports that came by the comm. They are no outputs, so saving the notebook leaves them out. */
class Warnings extends ReactWidget {
  problems: IProblem[] = [];

  constructor(private readonly options: IOptions) {
    super();
    this.addClass('gpukit');
    this.addClass('gpukit-Warnings');
  }

  protected render(): JSX.Element[] {
    const surroundings = this.options.surroundingsOf(this);
    return this.problems.map(({ id, report, stamps }) => (
      <ReportView key={id} report={report} stamps={stamps} trusted surroundings={surroundings} />
    ));
  }
}

export class Companion {
  readonly model: KernelModel;
  /** The problems whose cells are in this notebook changed. */
  readonly problemsChanged = new Signal<this, void>(this);
  problems: IProblem[] = [];
  private readonly known = new WeakSet<Cell>();
  private readonly warnings = new WeakMap<Cell, Warnings>();
  private scheduled = false;

  constructor(
    readonly panel: NotebookPanel,
    private readonly options: IOptions
  ) {
    this.model = new KernelModel(panel.sessionContext, options.autoLoad);
    this.model.stateChanged.connect(this.schedule, this);
    panel.context.model.cells.changed.connect(this.schedule, this);
    NotebookActions.executed.connect(this.onExecuted, this);
    this.schedule();
  }

  dispose(): void {
    this.model.dispose();
    Signal.clearData(this);
  }

  /** Go to the cell that shows a problem's report. */
  async goTo(problem: IProblem): Promise<void> {
    const cell = cellWithId(this.panel.content, problem.cellId);
    if (cell) {
      await revealCell(this.panel.content, cell);
      const reports = cell.node.querySelectorAll('.gpukit-Report');
      reports[0]?.scrollIntoView({ block: 'nearest' });
    }
  }

  private onExecuted(_: unknown, { notebook, cell }: { notebook: Widget; cell: Cell }): void {
    if (notebook === this.panel.content && !cell.isDisposed) {
      this.model.channel.cellRan(cell.model.sharedModel.getSource());
    }
  }

  /** After the notebook's own listeners, which make the widgets of new cells. */
  private schedule(): void {
    if (!this.scheduled) {
      this.scheduled = true;
      queueMicrotask(() => {
        this.scheduled = false;
        if (!this.panel.isDisposed) {
          this.refresh();
        }
      });
    }
  }

  private refresh(): void {
    const notebook = this.panel.content;
    const earlier = new Set(this.problems.map(problem => problem.id));
    this.problems = this.model.problems.filter(problem => cellWithId(notebook, problem.cellId));
    const news = this.problems.filter(problem => !earlier.has(problem.id)).at(-1)?.report;
    if (news) {
      this.options.announce(`gpukit ${news.severity}: ${news.message.replaceAll('`', '')}`);
    }
    for (const cell of notebook.widgets) {
      if (cell instanceof CodeCell) {
        this.adopt(cell);
        this.decorate(cell);
      }
    }
    this.problemsChanged.emit();
  }

  private adopt(cell: CodeCell): void {
    if (this.known.has(cell)) {
      return;
    }
    this.known.add(cell);
    captionOutputs(cell, this.options.foldTracebacks());
    // With the cell as the receiver, these end when it is disposed of.
    cell.outputArea.outputLengthChanged.connect(() => captionOutputs(cell, this.options.foldTracebacks()), cell);
    cell.model.stateChanged.connect((_, { name }) => name === 'executionCount' && this.showWarnings(cell), cell);
    void cell.ready.then(() => this.decorate(cell));
  }

  private decorate(cell: CodeCell): void {
    if (!cell.isDisposed && !cell.isPlaceholder()) {
      const marks = this.problems.flatMap(problem => marksOf(problem.report));
      const isHere = ({ place }: (typeof marks)[number]) =>
        place.cellId === null ? findCell(this.panel.content, place) === cell : place.cellId === cell.model.id;
      showMarks(cell, marks.filter(isHere));
      this.showWarnings(cell);
    }
  }

  /** A warning stays for as long as an output would: until its cell is cleared or run again. */
  private showWarnings(cell: CodeCell): void {
    const own = this.problems.filter(
      ({ stored, cellId, count }) => !stored && cellId === cell.model.id && count === cell.model.executionCount
    );
    let widget = this.warnings.get(cell);
    if (own.length === 0 || cell.isPlaceholder()) {
      this.warnings.delete(cell);
      return widget?.dispose();
    }
    if (!widget) {
      this.warnings.set(cell, (widget = new Warnings(this.options)));
      (cell.layout as PanelLayout).addWidget(widget);
    }
    widget.problems = own;
    widget.update();
  }
}
