// Like tally.py. The asynchronous call makes each answer depend on the thread pool too.
const token = require("crypto").randomUUID();
let requests = 0;

require("http")
  .createServer((_, response) => require("fs").stat(".", () => response.end(`${token}:${++requests}`)))
  .listen(8000, "127.0.0.1");
