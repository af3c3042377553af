import asyncio
import io
from pathlib import Path

from agents import RunConfig, Runner, set_tracing_disabled
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.models.openai_responses import OpenAIResponsesModel
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from e2b_server import Served
from openai import AsyncOpenAI

set_tracing_disabled(True)
MANIFEST = Manifest(root="/home/user/work", entries={"given.txt": File(content=b"given")})


class Agents(Served):
    def test_an_agent_works_in_a_sandbox(self):
        model = self.model([("exec_command", {"cmd": "cat given.txt; echo ' and run'"})])
        client = AsyncOpenAI(base_url=f"{model.url}/v1", api_key="made-up")
        agent = SandboxAgent(
            name="a", model=OpenAIResponsesModel("m", client), default_manifest=MANIFEST, capabilities=[Shell()]
        )
        sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions(sandbox_type="e2b"))
        asyncio.run(Runner.run(agent, "work", run_config=RunConfig(sandbox=sandbox)))
        self.assertIn("given and run", str(model.requests[-1]["input"][-1]))

    def test_a_session_is_paused_and_resumed(self):
        async def use():
            client, options = E2BSandboxClient(), E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True)
            async with await client.create(manifest=MANIFEST, options=options) as session:
                await session.write(Path("made"), io.BytesIO(b" and made"))
                self.assertEqual((await session.exec("sleep 600 & echo $! >pid")).exit_code, 0)
            async with await client.resume(session.state) as again:
                done = await again.exec("kill -0 $(cat pid) && cat given.txt made")
                self.assertEqual(
                    (done.stdout, (await again.read(Path("made"))).read()), (b"given and made", b" and made")
                )

        asyncio.run(use())
