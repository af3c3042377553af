// Uses E2B's JavaScript SDK on the server that the environment names.
const { deepStrictEqual: equal, rejects } = require("node:assert");
const { writeFileSync } = require("node:fs");
const { Sandbox, Template, CommandExitError, NotFoundError, TimeoutError } = require("e2b");

async function main() {
  const box = await Sandbox.create({ envs: { A: "1" }, metadata: { use: "test" } });
  equal((await box.commands.run("echo $A $PWD")).stdout, "1 /home/user\n");
  await rejects(box.commands.run("exit 3"), CommandExitError);
  await rejects(box.commands.run("sleep 600", { timeoutMs: 300 }), TimeoutError);

  let onChange;
  const changed = new Promise((resolve) => (onChange = resolve));
  const watch = await box.files.watchDir(".", onChange);
  await box.files.write("é f", "text");
  equal((await changed).name, "é f");
  await watch.stop();
  await box.files.write([{ path: "a/one", data: new Uint8Array([0, 255]).buffer }, { path: "a/empty", data: "" }]);
  equal([...(await box.files.read("a/one", { format: "bytes" })), await box.files.read("a/empty")], [0, 255, ""]);
  equal((await box.files.list("a")).map((entry) => [entry.name, entry.size]), [["empty", 0], ["one", 2]]);
  await rejects(box.files.read("absent"), NotFoundError);

  let shown = "";
  const terminal = await box.pty.create({ cols: 50, rows: 10, onData: (data) => (shown += Buffer.from(data)) });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  equal(shown.includes("10 50"), true);

  const head = await box.commands.run("head -1", { background: true, stdin: true });
  await head.disconnect();
  const [fork] = await box.fork();
  await box.pause();
  for (const copy of [fork, await Sandbox.connect(box.sandboxId)]) {
    const again = await copy.commands.connect(head.pid);
    await copy.commands.sendStdin(head.pid, `${copy.sandboxId}\n`);
    equal((await again.wait()).stdout, `${copy.sandboxId}\n`);
  }
  equal((await Sandbox.list({ query: { metadata: { use: "test" } } }).nextItems()).length, 2);
  await box.kill();
  equal(await box.isRunning(), false);

  writeFileSync("seed", "copied");
  await Template.build(Template({ fileContextPath: process.cwd() }).fromBaseImage().copy("seed", "seed"), "js");
  equal(await (await Sandbox.create("js")).files.read("seed"), "copied");
  console.log("all is well");
}

main();
