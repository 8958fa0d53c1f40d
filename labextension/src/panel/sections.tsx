/** The parts of the panel above the tree. */
import React from 'react';

import { Badges, hue, Icon, printable, Prose } from '../elements';
import { failureIcon, warningIcon } from '../icons';
import { KernelModel } from '../kernel/model';
import { IMemory } from '../kernel/protocol';
import { Companion } from '../notebook/companion';

const FIRST_MOVES = 4;

export function Section({
  title,
  aside,
  children
}: {
  title: string;
  aside?: string;
  children: React.ReactNode;
}): JSX.Element {
  return (
    <section className="gpukit-Section" aria-label={title}>
      <h3>
        {title}
        {aside && <span>{aside}</span>}
      </h3>
      {children}
    </section>
  );
}

export function Hardware({ model }: { model: KernelModel }): JSX.Element {
  const { status, switching } = model;
  const simulated = !!status?.simulated;
  return (
    <div className="gpukit-Hardware">
      {status?.device !== 'cuda' || simulated ? (
        <button
          type="button"
          className="jp-switch"
          role="switch"
          aria-checked={simulated}
          aria-busy={switching}
          aria-label="Simulated GPU"
          title="Meet CUDA's device mistakes without a GPU, until this kernel restarts"
          onClick={() => model.simulate(!simulated)}
        >
          <span className="jp-switch-label">Simulated GPU</span>
          <span className="gpukit-quiet">{switching ? 'switching…' : simulated ? 'on' : 'off'}</span>
          <span className="jp-switch-track" />
        </button>
      ) : null}
      {model.memory.map(memory => (
        <Memory key={memory.device} memory={memory} />
      ))}
    </div>
  );
}

function Memory({ memory: { device, name, fraction, text } }: { memory: IMemory }): JSX.Element {
  const percent = Math.min(100, 100 * fraction);
  return (
    <div className="gpukit-Memory" title={`${name}: memory that this kernel's tensors take`}>
      <div className="gpukit-Memory-caption">
        <Badges devices={[device]} />
        <span className="gpukit-Memory-name">{name === 'simulated' ? '' : name}</span>
        <span>{text}</span>
      </div>
      <div
        className="gpukit-Memory-bar"
        role="meter"
        aria-label={`Memory on ${device}`}
        aria-valuemin={0}
        aria-valuemax={100}
        aria-valuenow={Math.round(percent)}
        aria-valuetext={text}
      >
        {fraction > 0 && <div data-hue={hue(device)} data-full={percent >= 90} style={{ width: `${percent}%` }} />}
      </div>
    </div>
  );
}

export function Problems({ companion }: { companion: Companion }): JSX.Element | null {
  const { problems } = companion;
  if (problems.length === 0) {
    return null;
  }
  return (
    <Section title="Problems" aside={String(problems.length)}>
      <ul>
        {[...problems].reverse().map(problem => {
          const { severity, message } = problem.report;
          return (
            <li key={problem.id}>
              <button type="button" className="gpukit-Problem" onClick={() => void companion.goTo(problem)}>
                <Icon icon={severity === 'error' ? failureIcon : warningIcon} />
                <span>
                  <Prose text={message} />
                  <span className="gpukit-Problem-place">
                    {severity === 'error' ? 'Error' : 'Warning'} in cell [{problem.count}]
                  </span>
                </span>
              </button>
            </li>
          );
        })}
      </ul>
    </Section>
  );
}

export function Moves({ model: { moves, moreMoves } }: { model: KernelModel }): JSX.Element {
  const [all, showAll] = React.useState(false);
  const shown = all ? moves : moves.slice(0, FIRST_MOVES);
  const hidden = moves.length + moreMoves - shown.length;
  const rest = `and ${hidden.toLocaleString('en')} more`;
  return (
    <Section title="Last cell">
      <ul className="gpukit-Moves">
        {shown.map(({ name, from, to }) => (
          <li key={name}>
            <code>{printable(name)}</code>{' '}
            <span>
              {from.length ? (
                <>
                  <Badges devices={from} />{' '}
                  <span role="img" aria-label="moved to">
                    →
                  </span>
                </>
              ) : (
                <span className="gpukit-quiet">new on</span>
              )}{' '}
              <Badges devices={to} />
            </span>
          </li>
        ))}
        {moves.length === 0 && <li className="gpukit-quiet">No moves seen.</li>}
        {moves.length > 0 && hidden > 0 && (
          <li className="gpukit-quiet">
            {shown.length === moves.length ? (
              rest
            ) : (
              <button type="button" className="gpukit-Link" onClick={() => showAll(true)}>
                {rest}
              </button>
            )}
          </li>
        )}
      </ul>
    </Section>
  );
}
