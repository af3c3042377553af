// For each line of input, prints random bytes and a private key.
const crypto = require("crypto");
require("readline").createInterface({ input: process.stdin }).on("line", () =>
    crypto.randomBytes(4096, (_, fromWorker) => {
        const key = crypto.generateKeyPairSync("ed25519").privateKey.export({ format: "jwk" }).d;
        console.log(crypto.randomBytes(12).toString("hex"), fromWorker.toString("hex", 0, 12), key);
    }));
