/** Opening the course. With no server extension, a short-lived kernel copies it out of the installed package. */
import { JupyterFrontEnd } from '@jupyterlab/application';
import { Notification } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import { Contents, ServiceManager } from '@jupyterlab/services';
import { UUID } from '@lumino/coreutils';

import { runSilently, withGpukit } from './kernel/silently';

const FOLDER = 'gpukit-tutorials';
const FIRST_LESSON = '01-devices.ipynb';
const HAND_OUT = withGpukit(
  'from pathlib import Path',
  'from gpukit.cli.handout import hand_out',
  `hand_out(Path('${FOLDER}'))`,
  "answer = 'copied'"
);

/** `here` is the folder that the user is looking at. Lessons that are already there, or at the root, are used. */
export async function openTutorials(app: JupyterFrontEnd, here: string): Promise<void> {
  const { serviceManager: services, commands } = app;
  let folder = await findCopy(services.contents, here);
  if (folder === undefined) {
    const note = Notification.emit('Copying the gpukit tutorials…', 'in-progress', { autoClose: false });
    try {
      await handOut(services, here);
    } finally {
      Notification.dismiss(note);
    }
    folder = PathExt.join(here, FOLDER);
  }
  if (commands.hasCommand('filebrowser:go-to-path')) {
    await commands.execute('filebrowser:go-to-path', { path: `/${folder}` });
  }
  await commands.execute('docmanager:open', { path: PathExt.join(folder, FIRST_LESSON) });
}

async function findCopy(contents: Contents.IManager, here: string): Promise<string | undefined> {
  for (const folder of new Set([here, PathExt.join(here, FOLDER), '', FOLDER])) {
    if (await contents.get(PathExt.join(folder, FIRST_LESSON), { content: false }).catch(() => null)) {
      return folder;
    }
  }
}

async function handOut(services: ServiceManager.IManager, here: string): Promise<void> {
  await services.kernelspecs.ready;
  const { default: usual = '', kernelspecs = {} } = services.kernelspecs.specs ?? {};
  const names = [...new Set([usual, ...Object.keys(kernelspecs)])];
  let trouble = 'No Python kernel here has gpukit. Run "gpukit tutorials" in a terminal instead.';
  for (const name of names.filter(name => /^python/i.test(kernelspecs[name]?.language ?? ''))) {
    // The session's path sets the kernel's working folder.
    const path = PathExt.join(here, UUID.uuid4());
    const session = await services.sessions
      .startNew({ path, name: 'gpukit tutorials', type: 'gpukit', kernel: { name } })
      .catch(() => null);
    try {
      const answer = session?.kernel && (await runSilently(session.kernel, HAND_OUT));
      if (answer === 'copied') {
        return;
      }
      trouble = (answer as { error?: string } | undefined)?.error ?? trouble;
    } finally {
      await session?.shutdown();
    }
  }
  throw new Error(trouble);
}
