import { LabIcon } from '@jupyterlab/ui-components';

function icon(name: string, paths: string, colour = 'jp-icon3'): LabIcon {
  const body = `<g class="${colour}" fill="#616161" fill-rule="evenodd">${paths}</g>`;
  return new LabIcon({
    name: `gpukit:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24" aria-hidden="true">${body}</svg>`
  });
}

// A graphics card: a chip would look like Lab's icon for kernels.
const card =
  '<path d="M1 3h3v2h18l1 1v11l-1 1H4v3H2V5H1zM4 7v9h17V7zM7 19h10v2H7zM6 9h4v2H6zM6 12h4v2H6z' +
  'M15.5 8a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7zM15.5 10a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3z"/>';

export const cardIcon = icon('card', card);
export const tutorialsIcon = icon('tutorials', card, 'jp-icon-brand1');
export const warningIcon = icon('warning', '<path d="M12 2l11 19H1zM11 9v6h2V9zM11 16.5v2h2v-2z"/>', 'gpukit-warn');
export const failureIcon = icon(
  'failure',
  '<path d="M12 2a10 10 0 1 0 0 20 10 10 0 0 0 0-20zM11 6.5v7h2v-7zM11 15.5v2h2v-2z"/>',
  'gpukit-fail'
);

export const categoryIcons = {
  tensor: icon('tensor', '<path d="M4 4h7v7H4zM13 4h7v7h-7zM4 13h7v7H4zM13 13h7v7h-7z"/>'),
  module: icon('module', '<path d="M12 3l10 6-10 6L2 9zM4 13.5l8 4.8 8-4.8 2 1.2-10 6-10-6z"/>'),
  optimizer: icon('optimizer', '<path d="M2 7.5L3.5 6l6 6 4-4 6 6L22 11.5V18h-6.5l2.5-2.5-4.5-4.5-4 4z"/>'),
  loader: icon('loader', '<path d="M3 5h18v3H3zM3 10.5h10v3H3zM3 16h10v3H3zM16 10.5l6 4.25-6 4.25z"/>'),
  other: icon('other', '<path d="M4 4h6v2H6v12h4v2H4zM20 4v16h-6v-2h4V6h-4V4zM10 10h4v4h-4z"/>')
};
