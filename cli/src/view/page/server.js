// The calls that `coppice view` answers. Their paths are relative, so each carries the page's token.

/** @typedef {{input_tokens: number, cached_tokens: number, cache_write_tokens: number, output_tokens: number}} Usage */
/**
 * @typedef {{
 *   id: string, parents: string[], branch: string, step: number, time: string, subject: string, failure: string | null,
 *   complete: boolean, refusals: number, reward: number | null, scores: Score[], notes: number, is_culprit: boolean,
 *   is_files_only: boolean, has_changes: boolean, prompt: string | null, said: string[], has_agent: boolean, tokens: Usage | null,
 *   models: {named: string | null, substitute: string | null, has_response: boolean},
 * }} Step
 */
/** @typedef {{job: string, task: string | null, reward: number}} Score */
/**
 * @typedef {{
 *   name: string, id: string, state: string, has_agent: boolean, has_work: boolean, is_halted: boolean, is_session: boolean,
 *   paused_because: string | null,
 * }} Branch
 */
/**
 * @typedef {{
 *   version: number, is_daemon_running: boolean, is_fresh: boolean, nodes: [number, Step][],
 *   rows: [number, number, number][] | null, branches: Branch[] | null,
 * }} News
 */
/** @typedef {{kind: string, title: string, text: string, lines: number, diff?: string | null}} Block */
/** @typedef {{path: string, change: string, remarks: string[], insertions: number, deletions: number, patch: string}} File */
/** @typedef {{count: number, first: File[], left_out: string | null}} Files */
/** @typedef {{blocks: Block[], gaps: string[], processes: [number, string][], files: Files}} Details */
/** @typedef {{count: number, first: string[]}} Changed */
/** @typedef {{id: string, branch: string, files_only: boolean}} Rollback */
/**
 * @typedef {{
 *   graph: News, step: Details, diff: Files, changed: [string, Changed][], find: {hits: string[], next: number | null},
 *   fork: string, rollback: {told: string, undo: Rollback | null}, say: string, resume: string, start: null,
 * }} Replies
 */

/** The daemon words its advice for the command line. @param {string} text */
export const inOurWords = (text) =>
  text
    .replaceAll(/pass --files-only/g, "tick “Files only”")
    .replaceAll(/run `coppice rollback (\S+) \S+ --files-only`/g, "roll $1 back to its last step with “Files only”")
    .replaceAll(/--files-only/g, "“Files only”")
    .replaceAll(/run `coppice resume [^`\s]+`/g, "press Resume")
    .replaceAll(/`coppice resume [^`\s]+`/g, "Resume");

/**
 * @template {keyof Replies} Name
 * @param {Name} name
 * @param {object} request
 * @returns {Promise<Replies[Name]>}
 */
export async function call(name, request) {
  const response = await fetch(`api/${name}`, { method: "POST", body: JSON.stringify(request) }).catch(() => {
    throw new Error("coppice view has ended. Start it again, and open the address that it prints.");
  });
  if (response.ok) return response.json();
  if (response.headers.get("content-type") !== "application/json") throw new Error(await response.text());
  const { message, hint } = await response.json();
  throw new Error(inOurWords(hint ? `${message}\nHint: ${hint}` : message));
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
