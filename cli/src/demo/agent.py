"""An ordinary agent, which knows nothing of coppice: it runs what its model asks for until the model is done."""

import json
import os
import subprocess
from urllib.request import Request, urlopen

messages = [{"role": "user", "content": "Take three orders, then rename tea to chai."}]
while True:
    body = json.dumps({"model": "scripted", "messages": messages}).encode()
    with urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)) as response:
        reply = json.load(response)["choices"][0]["message"]
    messages.append(reply)
    if "tool_calls" not in reply:
        break
    for call in reply["tool_calls"]:
        command = "source shop.sh; " + json.loads(call["function"]["arguments"])["command"]
        with open("/tmp/output", "w+") as output:
            subprocess.run(["bash", "-c", command], stdout=output, stderr=output, check=False)
            output.seek(0)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": output.read().splitlines()[-1]})
print(reply["content"])
