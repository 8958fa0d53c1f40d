/** The buttons under a fix. Whether it is applied is read from the cells, so undo in an editor shows here too. */
import { checkIcon, fastForwardIcon, launchIcon, undoIcon } from '@jupyterlab/ui-components';
import React from 'react';

import { Button, counted, printable, useSignal } from '../elements';
import { Stamps } from '../kernel/protocol';
import { cellsToRun, plan, rewrite } from '../notebook/edits';
import { ISurroundings } from '../notebook/surroundings';
import { IEdit, IPlace, isInFile, labelOf } from './schema';

interface IProps {
  edits: IEdit[];
  stamps: Stamps;
  trusted: boolean;
  surroundings: ISurroundings;
  go: (place: IPlace) => void;
  /** Show why something cannot be done, or with "" stop showing it. */
  refuse: (reason: string) => void;
}

const UNTRUSTED = 'This output is not trusted, so its fix is off. Run the cell again, or trust the notebook.';
const NO_NOTEBOOK = 'Fixes are applied only in a notebook.';

export function Actions({ edits, stamps, trusted, surroundings, go, refuse }: IProps): JSX.Element {
  const { panel } = surroundings;
  useSignal(panel?.model?.contentChanged);
  const inCells = edits.filter(edit => !isInFile(edit));
  const inFiles = edits.filter((edit, at) => isInFile(edit) && edits.findIndex(each => each.file === edit.file) === at);
  const obstacle = !trusted ? UNTRUSTED : !panel ? NO_NOTEBOOK : '';
  const look = () => (panel && !obstacle ? plan(panel.content, inCells, stamps) : { changes: [], refusal: obstacle });
  const { changes } = look();
  const applied = changes.length > 0 && changes.every(change => change.applied);
  const toRun = () => (panel ? cellsToRun(panel.content, look().changes, surroundings.cell()) : []);
  const act = (side: 'before' | 'after') => () => {
    const { changes, refusal } = look();
    refuse(refusal ?? '');
    changes.forEach(change => rewrite(change.cell, change[side]));
  };
  const from = applied ? inCells.find(edit => edit.cellId === toRun()[0]?.model.id) : undefined;
  const count = applied ? toRun().length : 0;
  return (
    <div className="gpukit-Report-actions">
      {inCells.length > 0 && (
        // One button for both states: the focus stays, and a double click cannot land on "Re-run".
        <Button primary inactive={applied || !!obstacle} icon={applied ? checkIcon : undefined} onClick={act('after')}>
          <span aria-live="polite">{applied ? 'Fix applied' : 'Apply fix'}</span>
        </Button>
      )}
      {applied && (
        <>
          <Button primary icon={fastForwardIcon} onClick={() => surroundings.run(toRun())}>
            {count === 1 && toRun()[0] === surroundings.cell()
              ? 'Re-run this cell'
              : `Re-run ${counted(count, 'cell')}${from?.cell ? ` from [${from.cell}]` : ''}`}
          </Button>
          <Button icon={undoIcon} onClick={act('before')}>
            Undo
          </Button>
        </>
      )}
      {inFiles.map(edit => (
        <Button key={edit.file} icon={launchIcon} title={edit.file ?? ''} onClick={() => go(edit)}>
          Open {printable(labelOf(edit))}
        </Button>
      ))}
      {inFiles.length > 0 && <span className="gpukit-quiet">Edit the file yourself, then restart the kernel.</span>}
      {inCells.length > 0 && obstacle && <span className="gpukit-quiet">{obstacle}</span>}
    </div>
  );
}
