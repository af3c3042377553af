"""`coppice mcp`, through the protocol's official client."""

import asyncio
import os

from mcp import ClientSession, StdioServerParameters, stdio_client
from support import Case, cli, eventually, write


class Mcp(Case):
    def test_every_tool(self):
        write("f", "1\n2\n3\n")
        write("locked/a")
        options = ["mcp", "--ro", "locked", "--gate", "if grep -q barred; then echo not that; exit 1; fi"]
        asyncio.run(self.converse(StdioServerParameters(command="coppice", args=options, env=dict(os.environ))))

    async def converse(self, server):
        async with stdio_client(server) as streams, ClientSession(*streams) as session:

            async def call(tool, is_error=False, **arguments):
                result = await session.call_tool(tool, arguments)
                self.assertEqual(result.is_error, is_error, result)
                return result.content[0].text

            await session.initialize()
            tools = {tool.name: tool for tool in (await session.list_tools()).tools}
            self.assertLessEqual({"exec", "fork", "rollback", "log", "diff", "merge"}, tools.keys())
            self.assertEqual(tools["exec"].input_schema["required"], ["branch", "command"])

            await call("new", name="main")
            self.assertEqual(
                await call("exec", branch="main", command="x=é; echo $x; false"), "é\n\n[status 1; main@1]"
            )
            await call("fork", rev="main@1", name="try", count=2)
            await call("exec", branch="try-1", command='sed -i "1s/.*/$x/" f')
            await call("exec", branch="try-2", command="sed -i 1s/.*/clash/ f")
            await call("merge", **{"from": "try-1", "into": "main"})
            self.assertIn("\n  f\n", await call("merge", True, **{"from": "try-2", "into": "main"}))
            self.assertIn("-1\n+é\n", await call("diff", to="main"))
            self.assertIn("@2 Merged", await call("log", rev="main"))
            await call("rollback", branch="main", rev="main@1")
            self.assertEqual(await call("cat", rev="main", path="f"), "1\n2\n3\n")
            write("mine", "user\n")
            self.assertIn("A\tmine\nSynced 1 change", await call("sync", branch="main"))
            await call("discard", branch="try-2")
            self.assertEqual(len((await call("ls")).splitlines()), 3)

            self.assertIn("Read-only", await call("exec", branch="main", command="touch locked/a"))
            self.assertIn("not that", await call("exec", True, branch="main", command=": barred"))
            self.assertIn("did you mean main?", await call("log", True, rev="mian"))
            self.assertIn("unknown field `comand`", await call("exec", True, branch="main", comand=":"))
            long = await call("exec", branch="main", command="seq 1000000")
            self.assertTrue(len(long) < 70_000 and "left out" in long and "\n1000000\n" in long)

            sleeper = asyncio.create_task(call("exec", branch="main", command="sleep 600"))
            await asyncio.to_thread(eventually, lambda: "sleep 600" in cli("ps"))
            sleeper.cancel()
            self.assertIn("free", await call("exec", branch="main", command="echo free"))
