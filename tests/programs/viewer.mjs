// Uses `coppice view` in headless Chromium: node viewer.mjs SCENE [ARGUMENT...]. With $SCREENSHOTS it keeps pictures there.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { chromium } = createRequire(`${process.env.NODE_PATH}/`)("playwright-core");

const coppice = (...words) => execFileSync("coppice", words, { encoding: "utf8", stdio: ["ignore", "pipe", "pipe"] });
const refused = (...words) => assert.throws(() => coppice(...words), { status: 126 });
const last = (rev) => JSON.parse(coppice("log", rev, "-n", "1", "--json"));

const viewer = spawn("coppice", ["view", "--json"], { stdio: ["ignore", "pipe", "inherit"] });
process.on("exit", () => viewer.kill());
const { url } = JSON.parse(await once(createInterface(viewer.stdout), "line"));
const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const page = await browser.newPage({ viewport: { width: 1280, height: 720 } });
const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
page.on("console", (message) => message.text().startsWith("Failed to load resource") || faults.push(message.text()));
page.on("request", (request) => request.url().startsWith(url) || faults.push(`it asked for ${request.url()}`));
page.on("dialog", (dialog) => faults.push(`it opened ${dialog.message()}`));

async function sees(selector, ...texts) {
  const all = texts.reduce((found, hasText) => found.filter({ hasText }), page.locator(selector));
  await all.first().waitFor().catch(async (error) => {
    const there = await page.locator(selector).allInnerTexts();
    throw new Error(`${selector} lacks one of ${texts.join(" | ")}; it has:\n${there.join("\n")}\n${faults.join("\n")}`, { cause: error });
  });
}
const press = async (...keys) => {
  for (const key of keys) await page.keyboard.press(key);
};
const row = (hasText) => page.locator("#graph [role=option]", { hasText });
const chosen = (...texts) => sees("#graph [aria-selected=true]", ...texts);
const detailed = (...texts) => sees("#step[aria-busy=false]", ...texts);
const picture = (name) => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });

async function find(text, once = text) {
  await sees("#graph [role=option]", once);
  await press("/");
  await page.keyboard.type(text);
  await press("Enter");
}

/** Fills the form that a key opens, field by field, and sends it. */
async function submit(key, ...texts) {
  await press(key);
  for (const [index, text] of texts.entries()) {
    if (index > 0) await press("Tab");
    await page.keyboard.type(text);
  }
  await press("Enter");
}

const scenes = {
  async steps(uncapturable) {
    await sees("#empty", "No branches yet");
    coppice("new", "main", "--gate", "! grep -q forbidden || { echo not that; false; }", "--review", `! grep -q '"deleted","'`);
    coppice("exec", "main", "printf 'one\\ntwo\\n' >notes; sleep 600 & echo out; echo err >&2");
    await chosen("main@1");
    await detailed("Command", "out", "err", "Status 0", "notes", "+two", "sleep");
    refused("exec", "main", "echo forbidden");
    await chosen("main@2", "refused");
    await detailed("Refused by gate", "not that");
    refused("exec", "main", "rm notes");
    await detailed("main@3", "Undone by review", "rm notes");
    coppice("exec", "main", `${uncapturable} sed -i s/two/four/ notes`);
    await chosen("main@4", "incomplete");
    await detailed("Not captured", "python3", "-two", "+four");

    await submit("f", "bare");
    await sees("#fork-dialog [role=alert]", "cannot fork", "tick “Files only”");
    await press("Tab", "Space", "Enter");
    await sees("#toast", "Forked bare at step 4");
    await press("Home", "j");
    await chosen("main@1");
    await submit("f", "try");
    await sees("#branches [aria-selected=true]", "try");
    coppice("exec", "try", "kill -0 %1 && echo three >>notes");
    await chosen("try@2");
    await press("ArrowLeft", "ArrowRight");
    await chosen("try@2");

    await find("try@2");
    await submit("c");
    await sees("#parting", "They part at main@1");
    await sees("#left", "main@2", "not that");
    await sees("#right", "try@2", "+three");
    await sees("#left-total", "3 steps", "2 refused");
    await picture("comparison");
    await press("Home");
    await sees("#left", "From main@4 to try@2", "-four", "+three");
    await press("Escape", "Escape");
    await chosen("try@2");

    const tip = last("main").id;
    coppice("discard", "bare");
    await find("main@1");
    await submit("r", "main");
    await sees("#toast", "main is now at step 1");
    await sees("#graph .abandoned", "main@4");
    assert.equal(last("main").step, 1);
    await find(tip.slice(0, 8), "main@4");
    await press("r", "Tab", "Space", "Enter");
    await sees("#toast", "main is now at step 4");
    assert.equal(last("main").id, tip);

    await row("try@2").click();
    await page.reload();
    await chosen("try@2");
    const lightness = async (colorScheme) => {
      await page.emulateMedia({ colorScheme });
      await picture(colorScheme);
      const colours = await page.evaluate(() => ["backgroundColor", "color"].map((name) => getComputedStyle(document.body)[name]));
      return colours.map((colour) => Number(colour.match(/\d+/)[0]) > 128);
    };
    assert.deepEqual([await lightness("light"), await lightness("dark")], [[true, false], [false, true]]);

    coppice("daemon", "stop");
    await sees("#connection", "The daemon has stopped");
    await press("ArrowLeft");
    await detailed("press Start the daemon");
    await page.waitForResponse(/graph/);
    assert.throws(() => coppice("daemon", "status"), { status: 1 });
    coppice("merge", "try", "main", "--on-conflict", "take");
    await sees("#graph [role=option]", "main@5", "Merged");
    assert.equal(await page.locator("#graph path.merge").count(), 1);
    coppice("discard", "main", "try");
    await sees("#empty", "No branches yet");
    await press("d");
    await sees("#graph .abandoned", "try@2");
    viewer.kill();
    await sees("#connection", "coppice view has ended");
  },

  async runs(upstream, markup) {
    coppice("run", "fix", "--upstream", upstream, "--", "python3", "-B", "agent.py");
    await find("fix@1", "fix@2");
    await chosen("fix@1");
    await detailed("User", "work", "Model: m");
    await press("j");
    await detailed("thinking", "Call of bash", "Tool result", markup, "\\u{1b}", "\\u{202e}", "100 tokens in (60.0% cached), 7 out", "python3");
    assert.equal(await page.locator("main :is(img, script, iframe, b[id])").count(), 0);
    await picture("run");

    await submit("f", "retry", "Think again");
    await sees("#toast", "Forked retry at step 2");
    coppice("wait", "retry");
    await find("retry@3");
    await detailed("Said", "Think again");
    coppice("fork", "fix@2", "waiting", "--paused");
    await sees("#branches [role=option]", "waiting", "paused");
    await press("s");
    assert.equal(await page.inputValue("#say-dialog select"), "");
    await press("Escape");
    await page.click("#branches [role=option] >> text=waiting");
    await submit("s", markup);
    await sees("#toast", "waiting reads that");
    await page.click("#resume");
    await sees("#toast", "waiting is running");
    coppice("wait", "waiting");

    assert.throws(() => coppice("run", "down", "--upstream", "http://127.0.0.1:1", "--", "python3", "-B", "agent.py"), { status: 1 });
    assert.throws(() => coppice("wait", "down"), /exited with status 1/);
    await find("down@2");
    await sees("#step .failure", "Connection refused");
    await sees("#graph [aria-selected=true] .badge", "status 1");
    coppice("exec", "down", "seq 100000");
    await find("down@3");
    await detailed("100,000 lines");

    coppice("explore", "fix@2", "--name", "try", "-n", "2", "--say", "Be brief", "--score", "echo 0.75");
    await page.click("#jobs a");
    await sees("#runs [role=option]", "> Be brief");
    await page.goBack();
    await sees("#graph [role=option]", "reward 0.75");
    await page.selectOption("#order", "reward");
    await sees("#branches-0", "try", "0.75");
    await page.locator("#graph").focus();
    await find("fix@1");
    coppice("feedback", "fix@1", markup);
    await detailed("Feedback", markup);

    coppice("agent", "--name", "chat", "--model", "m", "--upstream", upstream, "-p", "Count");
    await find(">>> total");
    await detailed("Call of ipython", "total = 41");
    await submit("f", "twin", "Go on");
    await sees("#toast", "Forked the session twin");
    assert.equal(coppice("agent", "--name", "twin", "-p").trim(), "42");
    await find("chat@1");
    await submit("r", "chat");
    await sees("#toast", "chat is now at");
    assert.doesNotMatch(coppice("sessions", "export", "chat"), /total = 41/);
    await page.click("#toast button");
    await page.locator("#toast button").waitFor({ state: "detached" });
    assert.match(coppice("sessions", "export", "chat"), /total = 41/);
  },

  async following() {
    coppice("new", "main");
    for (const word of ["one", "two"]) coppice("exec", "main", `echo ${word} >>notes`);
    coppice("fork", "main", "try");
    const [tip, parent] = [last("try").id, last("main").id];
    await page.click("#branches [role=option] >> text=try");
    await row("main@1").click();
    await sees("#following", "on try");
    await page.reload();
    await chosen("main@1");
    await sees("#following", "on try");
    await press("f");
    assert.equal(await page.inputValue("#fork-dialog [name=name]"), "try-fork-1");
    await press("Escape");
    await submit("r");
    await sees("#toast", "try is now at step 1");
    assert.doesNotMatch(await page.innerText("#toast"), /coppice rollback/);
    assert.deepEqual([last("try").step, last("main").id], [1, parent]);
    await page.reload();
    await page.click("#undo");
    await sees("#toast", "try is now at step 2");
    assert.equal(last("try").id, tip);

    // A new step moves the choice along, unless the user is reading.
    coppice("exec", "try", "seq 300");
    await detailed("try@3", "300");
    await page.locator("#step").evaluate((pane) => (pane.scrollTop = 500));
    coppice("exec", "try", ":");
    coppice("feedback", "try@3", "Long");
    await detailed("try@3", "Long");
    await sees("#graph [role=option]", "try@4");
    assert.equal(await page.locator("#step").evaluate((pane) => pane.scrollTop), 500);

    await submit("c");
    await press("j");
    await page.reload();
    await sees("#parting", "They part at main@2");
    await sees("#right", "try@4");
    await page.goBack();
    await chosen("try@3");
    await page.goForward();
    await sees("#right", "try@4");
    await page.click("#back");
    await chosen("try@3");

    const gone = last("try").id;
    coppice("rollback", "try", "try@3");
    await sees("#graph .abandoned", "try@4");
    coppice("gc", "--keep", "0");
    await row("try@4").waitFor({ state: "detached" });
    await page.goto(`${url}#step=${gone}`);
    await sees("#toast", "no longer in the store");
  },

  async files() {
    coppice("new", "main");
    coppice("exec", "main", String.raw`printf 'a\nb\n' >unix; printf 'a\r\nb\r\n' >dos; echo x >full; echo x >plain; echo Hay$((6 * 7))`);
    coppice("exec", "main", String.raw`sed -i 's/$/\r/' unix; sed -i s/a/N$((5 * 5))/ dos; : >full; : >blank; mkdir hollow; ln -sf unix plain; ln -s dos way`);
    await detailed("main@2", "blank");
    await picture("files");
    await chosen("main@2", "blank +");
    for (const texts of [["unix", "LF becomes CRLF", "+a␍"], ["blank", "empty"], ["full", "empty"], ["hollow", "folder"], ["way", "link"], ["plain", "added", "link", "+unix"]]) {
      await sees("#step .file", ...texts);
    }
    assert.doesNotMatch(await page.locator("#step .file", { hasText: "N25" }).innerText(), /␍|CRLF/);
    await find("hay42", "main@2");
    await chosen("main@1");
    await sees("#found", /^1 of 1$/);
    await find("n25", "main@2");
    await chosen("main@2");
    coppice("bisect", "main", "--check", "test ! -e way");
    await chosen("main@2", "culprit");
    await detailed("first fails here: test ! -e way");
  },

  // The store has the runs that `viewer.rs` describes.
  async recorded() {
    await find("claude@1");
    await chosen("> mend it", "claude-sonnet-4-6");
    await find("claude@3");
    await chosen("Edit", "notes");
    await sees("#step .thinking", "Let me see.");
    await sees("#step .call .removed", "-old line");
    await sees("#step .call .added", "+new line");
    assert.doesNotMatch(await page.innerText("#step"), /old_string/);
    await picture("claude");
    await find("other@2");
    await chosen("claude-opus-4-6", "> Take care");
    await detailed("Model: claude-opus-4-6", "in place of the agent's claude-sonnet-4-6");
    await find("gemini@2");
    await sees("#step .thinking", "Let me see.");
    await find("refused@2");
    await sees("#step .failure", "status 400", "Out of credit");
    await sees("#step .unread", "a request that failed", "Lost words");
  },

  // The model answers each request once the file of its turn's number exists.
  async messages(upstream) {
    coppice("run", "slow", "-d", "--upstream", upstream, "--", "python3", "-B", "agent.py");
    await sees("#branches [role=option]", "slow", "working");
    await chosen("slow@1");
    await submit("s", "Too late for this one");
    await sees("#toast", "slow reads that");
    writeFileSync("turn-0", "");
    await chosen("slow@2");
    await sees("#step .block:last-of-type", "no model had read it", "Too late");
    coppice("daemon", "stop");
    await sees("#branches [role=option]", "slow", "halted");
    await page.click("#start");
    await page.locator("#start").waitFor({ state: "hidden" });
    await sees("#branches [role=option]", "slow", "halted");
    writeFileSync("turn-1", "");
    await page.click("#resume");
    await chosen("slow@3", "> Too late");
    await detailed("slow@3");
    assert.match((await page.locator("#step .block").allInnerTexts()).join("|"), /Said\nToo late for this one\|Response 2/);
  },

  async job() {
    await page.click("#jobs a");
    await sees("#job-title", "12 runs");
    const lines = (await page.locator("#runs [role=option]").allInnerTexts()).map((text) => text.split("\n"));
    assert.deepEqual([lines[0][0], lines[7][0]], ["first", "second"]);
    for (const rewards of [lines.slice(1, 7), lines.slice(8)].map((runs) => runs.map(([reward]) => Number(reward)))) {
      assert.deepEqual(rewards, rewards.toSorted((a, b) => b - a));
      assert.ok(rewards[0] > rewards[5]);
    }
    await picture("job");
    await press("End");
    await page.reload();
    await sees("#runs-13[aria-selected=true]");
    await submit("c");
    await sees("#left-total", `reward ${lines[8][0]}`);
    await sees("#right-total", `reward ${lines[13][0]}`);
    await press("Escape");
    await sees("#runs-13[aria-selected=true]");
    await press("g");
    await chosen(`reward ${lines[13][0]}`);
    assert.doesNotMatch(await page.innerText("#graph"), /incomplete/);
    await picture("rollout");

    await page.setViewportSize({ width: 390, height: 780 });
    for (const [view, open] of [["graph", null], ["runs", "#jobs a"], ["pairs", "#compare-runs"]]) {
      if (open) await page.click(open);
      if (view === "pairs") await press("Enter");
      await sees(`#${view} [role=option]`);
      await picture(`phone-${view}`);
      const cut = await page.locator(`#${view} .cut, button:visible`).evaluateAll((all) =>
        all.filter((it) => it.checkVisibility() && (it.getBoundingClientRect().right > innerWidth || it.scrollWidth > it.clientWidth + 1)).map((it) => it.textContent));
      assert.deepEqual([cut, await page.evaluate(() => document.documentElement.scrollWidth)], [[], 390]);
    }
  },

  async crowd() {
    coppice("new", "main");
    for (let step = 1; step <= 120; step++) coppice("exec", "main", `: ${step}`);
    coppice("fork", "main@60", "try", "-n", "500", "--paused");
    await sees("#counts", "121 steps, 501 branches");
    await press("End");
    await chosen("main@120");
    assert.ok((await page.locator("[role=option]").count()) < 100);
    await find("try-500", "main@120");
    await chosen("main@60", "+498");
    await press("z");
    const rows = (await page.locator("#graph [role=option]").allInnerTexts()).map((text) => text.split("\n").slice(0, 2).join(" "));
    assert.deepEqual(rows.slice(1), ["main@60 after 59 steps", "main@120 after 59 steps"]);
  },
};

await page.goto(url);
await sees("#counts", "step");
await scenes[process.argv[2]](...process.argv.slice(3));
assert.deepEqual(faults, []);
await browser.close();
process.exit();
