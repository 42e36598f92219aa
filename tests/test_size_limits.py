"""Input past each limit, in a process whose memory and time are capped: a blow-up or a hang kills it.

`CASES` has an entry for each row of the table in docs/limits.md.
"""

import ast
import asyncio
from dataclasses import dataclass
from pathlib import Path

import pytest
from pypdf import PdfWriter
from pypdf.generic import NameObject

from tests.builders import ROOT
from tests.capping import ON_LINUX, capped
from tests.documents.pdfs import write_pdf
from tests.model_server import HANG, Chat, Raw, delta, failure, sse

pytestmark = ON_LINUX

MEGABYTE = "x" * 2**20
LARGE_STATE = """
    doubled, wide = [], [[0] * 10**4] * 10**6
    for _ in range(60):
        doubled = [doubled, doubled]
    class Large(Flow):
        @start()
        async def write(self):
            self.state["b"] = {written}
            return {returned}
    await Large(checkpoint=True).kickoff(dict(a={given}))
"""


@dataclass
class Case:
    code: str
    said: str
    reply: object = None
    """What the server at URL answers."""
    files: object = None
    """Writes the files that the code reads."""
    load: str | None = None


def endless(piece, start="", status=200):
    """Far more than the process has room for."""
    return lambda request: Raw([start or " ", *[piece.encode()] * (2**32 // len(piece))], status)


def text_file(name, text, times=1):
    return lambda: Path(name).write_text(text * times, "utf-8")


def huge_file(name, size=2**32):
    def write():
        with open(name, "wb") as file:
            file.truncate(size)  # it takes no room on disk

    return write


def yaml_case(text, said, times=1, start=""):
    def write():
        Path("agents.yaml").write_text(start + text * times, "utf-8")
        Path("tasks.yaml").write_text("work: {description: Work}", "utf-8")

    return Case("from crewrt.project import project_from_yaml\nproject_from_yaml('.')", said, files=write)


def aliases(shape):
    levels = (f"a{n + 1}: &a{n + 1} " + shape.format(", ".join([f"*a{n}"] * 9)) for n in range(30))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


def source_case(kind, said, files):
    return Case(f"await Knowledge([knowledge.{kind}KnowledgeSource('a')]).add_sources()", said, files=files)


def pdf_case(said, write):
    return Case("next(documents.FileLoader('a.pdf').chunks())", said, files=write)


def forms(levels, times):
    """A page on which each form draws the next one so many times."""
    chain = [b"/X%d Do " % (n + 1) * times for n in range(levels)]
    return lambda: write_pdf("a.pdf", b"/X0 Do", forms=[*chain, "Text"])


def costly_fonts():
    """pypdf goes through all the fonts each time that the form is drawn."""
    writer = PdfWriter(clone_from=write_pdf("a.pdf", b"/X0 Do " * 99_000, forms=["a"]))
    fonts = writer.pages[0]["/Resources"]["/Font"]
    fonts.update({NameObject(f"/G{n}"): fonts["/F1"] for n in range(2000)})
    writer.write("a.pdf")


def page_tree(levels, times):
    """Each node lists the next one so many times."""
    nodes = [b"<</Type/Pages/Count 1/Kids[%b]>>" % (b"%d 0 R " % (n + 3) * times) for n in range(levels)]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (levels + 3)
    for number, body in enumerate([b"<</Type/Catalog/Pages 2 0 R>>", *nodes, b"<</Type/Page>>"], 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    end = b"trailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % (levels + 3, len(data))
    return lambda: Path("a.pdf").write_bytes(data + table + end)


def page_case(respond, said, options=""):
    code = f"""
        from aiohttp import web
        from aiohttp.test_utils import RawTestServer
        async def endless():
            while True:
                yield b"x" * 2**16
        async def respond(request):
            return {respond}
        async with RawTestServer(respond) as site:
            print((await tools.ScrapeWebsiteTool(str(site.make_url("/")), {options}).arun())[-100:])
    """
    return Case(code, said)


def never_connects(url, before=""):
    """The listener accepts nothing, so it answers no handshake, and has room for one connection to wait."""
    code = f"""
        import os, socket
        with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, socket.socket() as other:
            port = listener.getsockname()[1]
            {before}
            await model(base_url=f"{url}", timeout=0.1).complete("Hi")
    """
    return Case(code, "within 0.1 s")


def local_case(code, said):
    def fetch():
        from crewrt.providers.model_files import gguf_file

        gguf_file(SMALL)

    load = f"from crewrt.providers.local import serve\nserve({SMALL!r})"
    return Case(f"llm = LLM('local/{SMALL}', max_tokens=1)\n{code}", said, files=fetch, load=load)


def mcp_case(transport, tool, said, options=""):
    """After the refusal, the server must answer another call."""
    code = f"""
        from tests.tools.mcp_flood import flooding
        async with flooding({transport!r}, {options}) as server:
            offered = {{tool.name: tool for tool in await server.get_tools()}}
            try:
                print(len(await offered[{tool!r}].arun()), "characters", end=" ")
            except tools.ToolError as error:
                print(error, end=" ")
            server.timeout = 60
            assert await offered["ping"].arun() == "pong"
    """
    return Case(code, said)


def starts_itself(again):
    code = f"{again}\nhelper = agent(always(ToolCall('again')), again)\nawait helper.kickoff('Go')"
    return Case(code, "limit of 50 levels")


def deep_state(given, written):
    code = f"""
        class Deep(Flow):
            @start()
            async def write(self):
                self.state["b"] = {written}
        await Deep().kickoff(dict(a={given}))
    """
    return Case(code, "nested too deeply")


def saved(depth, said):
    code = f"""
        team = crew(agent(always("ok")), checkpoint=True)
        await team.kickoff(dict(a=nested({depth})), run_id="r")
        print((await team.resume("r")).raw)
    """
    return Case(code, said)


def tool_calls(count, said):
    code = f"""
        helper = agent(lambda messages: "ok" if messages[2:] else [ToolCall("ping") for _ in range({count})], ping)
        print(len((await helper.kickoff("Go")).tool_results))
    """
    return Case(code, said)


def queued(quota):
    code = f"""
        llm = model({quota})
        calls = [asyncio.create_task(llm.complete("Hi")) for _ in range(2000)]
        await asyncio.gather(*calls[:5])
        print(sum(call.cancel() for call in calls), "waited")
    """
    return Case(code, "1995 waited", Chat("ok", usage={"prompt_tokens": 1, "completion_tokens": 99}))


SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRANSPORTS = ("stdio", "json", "events")
PROXY = "os.environ.update(https_proxy=f'http://127.0.0.1:{port}', no_proxy='')"
ASK, STREAM = "await model().complete('Hi')", "await model().complete('Hi', stream=True)"
RECALL = "await Memory(embedder=embedder({})).recall('Hi')"
LOOPING = "await agent(always(ToolCall('ping')), ping, max_iter=10**9, {}).kickoff('Go')"
STRUCTURED = "await agent(always({})).kickoff('Go', response_format=Answer)"
UNPACK = "from crewrt.runtime.codec import pack, unpack\n"
MCP = "await tools.MCPServer(command=sys.executable, args=['-c', 'import sys; sys.stdin.read()'], connect_timeout=0.1)"

CASES = {
    "Silence from a model": [
        Case("await model(timeout=0.1).complete('Hi')", "silent for 0.1 s", Raw([HANG])),
        never_connects("http://127.0.0.1:{port}", "other.connect(listener.getsockname())"),
        never_connects("https://127.0.0.1:{port}"),
        never_connects("https://model.invalid", PROXY),
    ],
    "One request": [
        Case("await model(total_timeout=0.2).complete('Hi', stream=True)", "after 0.2 s", Raw([": \n\n"] * 10**6))
    ],
    "An embedder's silence": [
        Case(RECALL.format("timeout=0.1"), "silent for 0.1 s", Raw([HANG])),
        Case(RECALL.format("total_timeout=0.1"), "after 0.1 s", Raw([" ", HANG])),
    ],
    "Retries of a request": [
        Case(
            "await model(max_retries=2).complete('Hi')",
            "raise max_retries",
            failure(500, headers={"retry-after-ms": "1"}),
        ),
        Case("await model(max_retries=2).complete('Hi')", "HTTP 429", failure(429, headers={"retry-after": "121"})),
    ],
    "Requests and tokens a minute": [queued("max_rpm=5"), queued("max_tpm=550, max_tokens=99")],
    "A reply, or one event": [
        Case(ASK, "limit of 64 MB", endless(MEGABYTE)),
        Case(RECALL.format(""), "limit of 64 MB", endless(MEGABYTE)),
        Case(STREAM, "over 64 MB", endless(MEGABYTE, "data: ")),
        Case(STREAM, "limit of 256 MB", endless(delta(content=MEGABYTE), "\n")),
        Case(STREAM, "limit of 256 MB", endless(f": {MEGABYTE}\n\n", "\n")),
    ],
    "JSON values in a reply": [
        Case(ASK, "limit of 2,000,000 values", lambda request: Raw(["[" + "[]," * 20_000_000 + "1]"])),
        Case(RECALL.format(""), "limit of 2,000,000 values", lambda request: Raw(["[" + "{}," * 20_000_000 + "1]"])),
        Case(STREAM, "limit of 2,000,000 values", lambda request: Raw(["data: [" + "[]," * 20_000_000 + "1]\n\n"])),
        Case(STREAM, "limit of 2,000,000 values", lambda request: Raw([":a\n" * 20_000_000 + "\n"])),
        Case(
            "print(ToolCall.parse('f', '{\"a\": [' + '[],' * 20_000_000 + '1]}', None).problem)", "limit of 2,000,000"
        ),
        Case(f"print(len(({ASK}).text))", "15000000", lambda request: Chat('\\",[{' * 3_000_000)),
    ],
    "An error's body": [
        Case(ASK, "HTTP 500: xxx", endless(MEGABYTE, status=500)),
        Case(RECALL.format(""), "HTTP 400: xxx", endless(MEGABYTE, status=400)),
    ],
    "JSON in a reply": [
        Case(ASK, "limit of 200 levels", Raw(['{"a":' * 10**6])),
        Case(ASK, "limit of 200 levels", Raw(['{"a":' * 300 + "1" + "}" * 300])),
        Case(STREAM, "limit of 200 levels", Raw(["data: " + "[" * 10**6 + "\n\n"])),
        Case("print(ToolCall.parse('f', '{\"a\":' * 10**6, None).problem)", "recursion limit"),
    ],
    "Tool calls in one reply": [tool_calls(1000, "1000\n"), tool_calls(100_000, "over the limit of 1,000")],
    "A [local model's]": [
        local_case("await llm.complete('word ' * 10_000)", "context size (8192 tokens)"),
        local_case("await llm.complete(chr(0x1F9EC) * 250_000)", "context size (8192 tokens)"),
        local_case("await llm.complete('word ' * 20_000_000)", "limit of 250,000"),
        local_case("await Agent(name='A', llm=llm).kickoff('word ' * 4_000_000)", "limit of 250,000"),
    ],
    "Tokens, requests, dollars or time": [
        Case(LOOPING.format("budget=Budget(max_requests=50)"), "BudgetExceededError"),
        Case(LOOPING.format("budget=Budget(max_tokens=5000)"), "BudgetExceededError"),
        Case(
            "set_price('answer', input=100, output=100)\n" + LOOPING.format("budget=Budget(max_cost=1)"),
            "BudgetExceededError",
        ),
        Case(LOOPING.format("max_execution_time=0.1"), "max_execution_time"),
    ],
    "Turns of an agent": [
        Case("await agent(always(ToolCall('ping')), ping).kickoff('Go')", "max_iter=25"),
        Case(
            """
            def passes_it_on(messages, tools):
                if "limit of" in messages[-1]["content"]:
                    return messages[-1]["content"]
                [other] = tools[0]["function"]["parameters"]["properties"]["agent_name"]["enum"]
                return ToolCall(tools[0]["function"]["name"], dict(agent_name=other))
            front = Agent(name="Front", llm=passes_it_on, sub_agents=[Agent(name="Back", llm=passes_it_on)])
            print((await front.kickoff("Go")).raw)
            """,
            "limit of 10",
        ),
    ],
    "Depth of delegation": [
        Case(
            """
            def delegates(messages, tools):
                if messages[-1]["role"] == "tool":
                    return messages[-1]["content"] + ">"
                if not tools:
                    return "<"
                [other] = tools[0]["function"]["parameters"]["properties"]["coworker"]["enum"]
                return ToolCall("delegate_work_to_coworker", dict(task="Work", context="", coworker=other))
            pair = [agent(delegates, role=role, allow_delegation=True) for role in "AB"]
            print((await Crew(agents=pair, tasks=[Task(description="Work", agent=pair[0])]).kickoff()).raw)
            """,
            "<>>>\n",
        )
    ],
    "Runs inside runs": [
        starts_itself("async def again(): return await helper.kickoff('Go')"),
        starts_itself("import uuid\nasync def again(): return await helper.kickoff('Go', run_id=uuid.uuid4().hex)"),
        starts_itself("def again(): return helper.kickoff_sync('Go')"),
        Case(
            """
            class Again(Flow):
                @start()
                async def again(self):
                    await Again().kickoff()
            await Again().kickoff()
            """,
            "limit of 50 levels",
        ),
    ],
    "Runs of one flow method": [
        Case(
            """
            class Loop(Flow):
                @start("again")
                async def work(self): ...
                @router(work)
                async def decide(self):
                    return "again"
            await Loop().kickoff()
            """,
            "max_method_calls=100",
        )
    ],
    "Depth of a flow's state": [
        deep_state("nested(100_000)", "1"),
        deep_state("1", "nested(100_000)"),
        deep_state("1", "self.state"),
        Case("await crew(agent(always('ok')), 'Use {a}').kickoff({'a': nested(100_000)})", "nested too deeply"),
    ],
    "A flow's first state": [
        Case(LARGE_STATE.format(given=given, written=written, returned=returned), "limit of 50,000,000 values")
        for given, written, returned in [("doubled", 1, 1), (1, "doubled", 1), (1, 1, "doubled"), ("wide", 1, 1)]
    ],
    "Retries for a guardrail": [
        Case(
            "await agent(always('ok'), guardrail=lambda output: (False, 'No')).kickoff('Go')", "guardrail_max_retries"
        ),
        Case(STRUCTURED.format("'prose'"), "max_output_retries"),
    ],
    "JSON values in the prose": [
        Case(STRUCTURED.format("'[1] ' * 10**6"), "over 200 JSON values"),
        Case(STRUCTURED.format("'[' * 10**6"), "too deep"),
    ],
    "A tool's result in the prompt": [
        Case(
            """
            def flood():
                return "x" * 10**8
            def measure(messages):
                return f"{round(len(messages[-1]['content']), -3)} shown" if messages[2:] else ToolCall("flood")
            print((await agent(measure, flood).kickoff("Go")).raw)
            """,
            "50000 shown",
        )
    ],
    "A shared tool cache": [
        Case(
            """
            cache = InMemoryToolCache()
            for size, count in [(10, 10_000), (10**6, 2000)]:
                for n in range(count):
                    cache.add("tool", dict(n=n), "x" * size)
                print(len(cache), end=" ")
            """,
            "1024 49 ",
        )
    ],
    "Runs of a batch at once": [
        Case(
            """
            running = most = 0
            async def count(messages):
                nonlocal running, most
                most = max(most, running := running + 1)
                await asyncio.sleep(0.01)
                running -= 1
                return "ok"
            await crew(agent(count)).kickoff_for_each([{}] * 1000)
            print(most, "at once")
            """,
            "16 at once",
        ),
        Case(
            """
            together, busy, counts = threading.Barrier(100), [], []
            def meet(messages):
                busy.append(1)
                counts.append(len(busy))
                together.wait()
                return str(busy.pop())
            helper = agent(meet)
            await asyncio.gather(*(helper.kickoff("Go") for _ in range(1000)))
            print(max(counts), "threads")
            """,
            "100 threads",
        ),
    ],
    "Events waiting for handlers": [
        Case(
            """
            import logging
            from crewrt.events import BaseEvent
            logging.basicConfig(stream=sys.stdout)
            class Drop(BaseEvent):
                type: str = "drop"
            @event_bus.on(Drop)
            async def hear(event): ...
            async def flood(messages):
                for _ in range(60_000):
                    event_bus.emit(None, Drop())
                return "ok"
            await agent(flood).kickoff("Go")
            """,
            "dropped_events=10000",
        )
    ],
    "A value in a checkpoint": [
        saved(150, "ok"),
        saved(197, "within 190 levels"),
        saved(100_000, "can't be saved"),
        Case(UNPACK + "pack(nested(100_000), 'state')", "nested too deeply"),
        Case(UNPACK + "unpack(nested(100_000))", "is damaged"),
        Case(UNPACK + "unpack({'$': 'fraction', 'value': '1e999999999'})", "is damaged"),
    ],
    "A `run_id`": [
        Case("await agent(always('ok')).kickoff('Go', run_id='x' * 10**8)", "1 to 512 characters"),
        Case("Session(id='x' * 10**8)", "1 to 512 characters"),
    ],
    "An [input file]": [
        Case("await agent(always('ok')).kickoff('Go', input_files={'a': 'a'})", "limit of 20 MB", files=huge_file("a"))
    ],
    "A prompt file": [
        Case(
            f"from crewrt import load_prompt_from\nload_prompt_from({given})",
            "limit of 5,000,000",
            files=huge_file("a"),
        )
        for given in ("'a'", "['a']")
    ],
    "A YAML file": [
        yaml_case(aliases("[{}]"), "limit of 500,000 values"),
        yaml_case(aliases("{{<<: [{}]}}"), "limit of 500,000 values"),
        yaml_case("[", "limit of 100 levels", 10**6, "a: "),
        yaml_case("- ", "limit of 100 levels", 10**6),
        yaml_case("".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900)), "100 levels", start="a0: &a0 []\n"),
        yaml_case("a: &a {b: *a}", "holds itself"),
        yaml_case(":1", "thousands of digits", 10**6, "a:\n  b: 1"),
        yaml_case(MEGABYTE, "limit of 5,000,000 characters", 5, "a: "),
    ],
    "A text [document]": [
        Case("print(next(documents.FileLoader('a').chunks()).location)", "line 1", files=huge_file("a")),
    ],
    "Text piped to": [
        Case(
            """
            from crewrt.cli.digest import digest
            with open("a", encoding="utf-8") as sys.stdin:
                digest(["-"])
            """,
            "limit of 100 MB",
            files=huge_file("a"),
        )
    ],
    "The file of a [`ReplayLLM`]": [
        Case("from crewrt.testing import ReplayLLM\nReplayLLM('a')", "limit of 100 MB", files=huge_file("a"))
    ],
    "A chunk of lines": [
        Case(
            "print(max(len(chunk.text) for chunk in documents.FileLoader('a', 'lines').chunks()), 'at most')",
            "96000 at most",
            files=huge_file("a", 2**30),
        )
    ],
    "A CSV cell": [source_case("CSV", "field limit (131072)", text_file("a", 'a,b\n1,"' + "x\n" * 10**5))],
    "A CSV line": [
        source_case("CSV", "limit of 2,000,000", huge_file("a", 2**30)),
        source_case("JSON", "limit of 100,000,000", huge_file("a", 2**30)),
        source_case("JSON", "nested too deeply", text_file("a", "[", 10**6)),
    ],
    "A PDF's pages": [
        pdf_case("over the limit of 50,000", page_tree(2, 230)),
        pdf_case("page tree entry limit", page_tree(10, 10)),
    ],
    "A PDF's drawing commands": [
        pdf_case("limit of 20 MB", lambda: write_pdf("a.pdf", "a) Tj (" * 5_000_000)),
        pdf_case("limit of 20 MB", lambda: write_pdf("a.pdf", b"/X0 Do " * 1000, forms=[MEGABYTE])),
        pdf_case("limit of 1 GB", lambda: write_pdf("a.pdf", *[b"/X0 Do " * 10] * 200, forms=[MEGABYTE])),
    ],
    "A PDF's page:": [
        pdf_case("text over the limit of 1 MB", lambda: write_pdf("a.pdf", b"BT " + b"(%b)'" % (b"a" * 100) * 11_000)),
        pdf_case("text over the limit of 1 MB", lambda: write_pdf("a.pdf", b"/X0 Do " * 99_999, forms=["x" * 150])),
        pdf_case("tokens per stream", lambda: write_pdf("a.pdf", b"/X0 Do", forms=[b"(a)Tj " + b"1 " * 2_000_000])),
        pdf_case("limit of 10 s", costly_fonts),
    ],
    "Form objects": [
        Case(
            "print(sum(chunk.text.count('Text') for chunk in documents.FileLoader('a.pdf', 'pages').chunks()))",
            "10000\n",
            files=forms(4, 10),
        ),
        Case(
            "print(next(documents.FileLoader('a.pdf').chunks()).text.strip())",
            "Legend\n",
            files=lambda: write_pdf("a.pdf", b"/X0 Do " * 99_999 + b"/X1 Do", forms=[b"0 0 1 1 re f", "Legend"]),
        ),
        pdf_case("limit of 100,000 times", forms(20, 10)),
        pdf_case("limit of 30 levels", forms(2000, 1)),
        pdf_case("limit of 30 levels", lambda: write_pdf("a.pdf", b"/X0 Do", forms=[b"/X0 Do"])),
    ],
    "Words of a question": [
        Case(
            """
            memory = Memory()
            for word in ("w0", "w500000", "w999999"):
                memory.remember(word)
            print(sorted(found.content for found in await memory.recall(" ".join(f"w{n}" for n in range(10**6)))))
            """,
            "['w0', 'w999999']",
        )
    ],
    "Text that is embedded": [
        Case(
            """
            sizes = []
            memory = Memory(embedder=lambda texts: sizes.extend(map(len, texts)) or [[1.0]] * len(texts))
            memory.remember("word " * 10**6)
            await memory.recall("word " * 10**6)
            print(max(sizes), "at most")
            """,
            "6000 at most",
        )
    ],
    "A [web page]": [
        page_case("web.Response(body=endless(), content_type='text/plain')", "first 2,097,152 bytes"),
        page_case("web.Response(status=302, headers=dict(Location='/'))", "more than 10 times"),
        page_case("await asyncio.Event().wait()", "within 0.1 s", "timeout=0.1"),
    ],
    "A [file]": [
        Case("await tools.FileReadTool().arun('a')", "limit of 5,242,880 bytes", files=huge_file("a")),
        Case("await tools.FileWriterTool().arun('a', 'x' * 10**8)", "limit of 5,242,880 bytes"),
        Case(
            "print(await tools.DirectoryReadTool().arun())",
            "more than these 1,000 files",
            files=lambda: [Path(str(n)).touch() for n in range(3000)],
        ),
    ],
    "A search or crawl service": [
        Case(
            "await tools.SerperDevTool(base_url=URL, api_key='test', fallback=False).arun('Hi')",
            "over 32 MB",
            endless(MEGABYTE),
        ),
        Case(
            "await tools.SerperDevTool(base_url=URL, api_key='test', fallback=False).arun('Hi')",
            "limit of 2,000,000 JSON values",
            lambda request: Raw(["[" + "[]," * 10_000_000 + "1]"]),
        ),
    ],
    "A [crawl]": [
        Case(
            """
            from aiohttp import web
            from aiohttp.test_utils import RawTestServer
            async def respond(request):
                page = dict(markdown="Text")
                return web.json_response(dict(id="a", status=status, data=[page], next="?skip=1"))
            async with RawTestServer(respond) as site:
                crawl = tools.FirecrawlCrawlWebsiteTool(base_url=str(site.make_url("/")), api_key="test")
                status = "completed"
                print((await crawl.arun(URL)).count("Text"), "pages")
                status, crawl.crawl_timeout = "scraping", 0.1
                await crawl.arun(URL)
            """,
            "10 pages\nToolError The crawl was stopped, since it took over 0.1 s",
        )
    ],
    "An [MCP server's]": [
        Case(MCP + ".get_tools()", "within 0.1 s"),
        Case("await tools.MCPServer(url=URL, connect_timeout=0.1).get_tools()", "within 0.1 s", Raw([HANG])),
        *(mcp_case(transport, "hang", "did not answer within 0.1 s", "timeout=0.1") for transport in TRANSPORTS),
    ],
    "An MCP server's result": [
        *(mcp_case(transport, "endless", "limit of 32 MB") for transport in (*TRANSPORTS, "gzip")),
        *(mcp_case(transport, "dense", "limit of 1,000,000 JSON values") for transport in TRANSPORTS),
        *(mcp_case(transport, "large", "20000000 characters") for transport in TRANSPORTS),
    ],
    "An MCP server's list": [
        *(mcp_case(transport, "ping", "limit of 32 MB", "listing='endless'") for transport in TRANSPORTS),
        mcp_case("stdio", "ping", "list of tools is over the limit of 32 MB", "listing='long pages'"),
        mcp_case("stdio", "ping", "limit of 10,000 tools", "listing='many pages'"),
    ],
    "Runs at once, on a server": [
        Case(
            """
            from collections import Counter
            from tests.server.hosting import serving
            async def hang(messages):
                await asyncio.Event().wait()
            async with serving([agent(hang)], drain_seconds=0) as api:
                order = dict(name="helper", message="Hi")
                print(Counter([(await api.call("POST", "/v1/runs", order))[0] for _ in range(2100)]))
            """,
            "{200: 2000, 429: 100}",
        )
    ],
    "A calculator's expression": [
        Case("await tools.calculate.arun('1+' * 10**7)", "over 500 characters"),
        Case("await tools.calculate.arun('9**9**9**9')", "limit of 1,000 digits"),
        Case("await tools.calculate.arun('factorial(10**900)')", "limit of 1,000 digits"),
    ],
}
ELSEWHERE = {
    "A [rule's]": ["rules/test_limits.py::test_a_rule_past_a_limit_is_not_saved"],
    "A chain of YAML": ["project/test_limits.py::test_a_long_chain_of_tasks"],
    "[Simulations]": ["testing/test_limits.py::test_too_many_repeats"],
    "A request's body": ["server/test_limits.py::test_a_body_past_a_limit"],
    "Ended runs and sessions": [
        "server/test_limits.py::test_a_session_in_memory_cannot_grow_without_end",
        "server/test_limits.py::test_the_oldest_runs_leave_memory_when_they_are_large",
        "server/test_guards.py::test_only_sessions_with_a_history_count_against_the_limit",
    ],
    "The inputs and message": [
        "distributed/test_fleet.py::test_a_request_past_the_limit_is_refused_and_leaves_nothing"
    ],
    "Workers lost": ["distributed/test_fleet.py::test_a_run_that_keeps_losing_workers_fails"],
}
"""Rows that are tested with their packages. The last two need a database, and are not capped."""


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=f"{row} {n}") for row, cases in CASES.items() for n, case in enumerate(cases)]
)
async def test_input_past_a_limit(server, case):
    server.script(case.reply)
    if case.files:
        await asyncio.to_thread(case.files)

    assert case.said in await capped(case.code, server, case.load)


def test_each_limit_in_the_manual_has_a_case():
    table = (ROOT / "docs/limits.md").read_text("utf-8").partition("| --- |\n")[2].partition("\n\n")[0]
    rows = [line.removeprefix("| ") for line in table.splitlines() if not line.startswith("| **")]

    assert len(rows) >= len(CASES)
    assert [row for row in rows if not row.startswith((*CASES, *ELSEWHERE))] == []


@pytest.mark.parametrize("test", [test for tests in ELSEWHERE.values() for test in tests])
def test_a_test_that_is_named_for_a_limit_exists(test):
    file, name = test.split("::")

    assert name in [getattr(node, "name", "") for node in ast.parse((ROOT / "tests" / file).read_bytes()).body]


async def test_many_items_of_a_response_take_linear_time(server):
    items = ({"type": "reasoning", "id": str(n), "summary": [{"text": "x" * 100}]} for n in range(60_000))
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    server.script(Raw([sse(*events, {"type": "response.completed", "response": {}})]))
    code = "print(len((await model(api='responses').complete('Hi', stream=True)).reasoning))"

    assert await capped(code, server) == "6000000\n"


async def test_a_deep_schema(server):
    code = """
        schema = {"type": "object", "properties": {"a": {"examples": nested(100_000)}}}
        await model(response_format={"type": "json_schema", "json_schema": {"schema": schema}}).complete("Hi")
    """

    assert "can't be written as JSON" in await capped(code, server)


async def test_answers_and_templates_made_to_be_slow():
    code = """
        from crewrt.agents.placeholders import fill
        from crewrt.agents.structured import parse_answer
        from crewrt.errors import OutputValidationError
        for unit in ["[", "{", '{"a":', '{"', "[1] ", "{ ", "{a", "a", " ", "9", "<think>", "[1,"]:
            text = "{" + unit * (10**6 // len(unit))
            assert fill(text, {"a": 1}) == text
            try:
                print(parse_answer(text, Answer))
            except OutputValidationError:
                pass
    """

    assert await capped(code) == ""


async def test_comments_before_the_first_event_take_linear_time():
    code = """
        from crewrt.providers.sse import EventReader
        reader = EventReader()
        for _ in range(300_000):
            reader.feed(b":" * 100 + b"\\n\\n")
    """

    assert await capped(code) == ""


@pytest.mark.parametrize(
    "each",
    [
        "{'content': ' ' * 50}",
        "{'refusal': 'x' * 100}",
        "{'reasoning_details': [{'text': 'x' * 100}]}",
        "{'tool_calls': [{'index': 0, 'id': str(n), 'function': {'name': 'f'}}]}",
        "{'tool_calls': [{'index': 0, 'function': {'name': 'f', 'arguments': 'x'}}]}",
        "{'tool_calls': [{'function': {'name': 'f', 'arguments': '{\"a\":'}}]}",
        "{'tool_calls': [{'function': {'name': 'f', 'arguments': '{x}' if n else '{\"a\": \"'}}]}",
    ],
)
async def test_many_chat_deltas_take_linear_time(each):
    code = f"""
        from crewrt.providers.openai_chat import ChatAssembler
        assembler = ChatAssembler("")
        for n in range(150_000):
            assembler.read_events([dict(choices=[dict(delta={each})], usage={{str(n): 1}})])
        assembler.reply()
    """

    assert await capped(code) == ""
