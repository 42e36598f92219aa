from crewrt import Agent
from crewrt.knowledge import Knowledge
from crewrt.rules import RulesWorkflow
from tests.model_server import Chat
from tests.rules.repos import commit, git, publish


async def found(wf, query, **options):
    return [rule.path for rule in await wf.search_rules(query, **options)]


async def test_search_sees_one_branch_and_follows_it(wf, repo):
    commit(repo, {"pay.md": "---\ntags: [finance]\n---\nBudgets are validated.", "trip.md": "A travel budget."})
    draft = await wf.create_rule("secret.md", {}, "A draft budget.")

    assert await found(wf, "budget validation", branch="main") == ["pay.md", "trip.md"]
    assert await found(wf, "budget", tags=["finance"]) == await found(wf, "budget validation", limit=1) == ["pay.md"]
    on_branch = await wf.search_rules("budget", branch=draft.branch)
    assert [rule.path for rule in on_branch if rule.status == "editing"] == ["secret.md"]
    assert await found(wf, "draft") == []

    git(repo, "rm", "pay.md")
    commit(repo, {"trip.md": "Trains only."})
    await publish(wf, "secret.md")
    assert await found(wf, "budget") == ["secret.md"]


async def test_only_changed_rules_are_embedded_again(repo):
    embedded = []

    def embedder(texts):
        embedded.extend(texts)
        return [[1, 0] if "Bees" in text or "honey" in text else [0, 1] for text in texts]

    assert await found(await RulesWorkflow.open(repo, embedder=embedder), "honey") == ["b.md"]
    commit(repo, {"c.md": "Seas."})
    embedded.clear()
    await found(await RulesWorkflow.open(repo, embedder=embedder), "honey")

    assert [word for word in ("Step", "Bees", "Seas") if word in str(embedded)] == ["Seas"]


async def test_an_agent_gets_published_rules_and_never_drafts(wf, server):
    server.script(Chat(calls=[("search_rules", {"query": "refund"})]), "Done")
    clerk = Agent(name="Clerk", llm=server.llm(), knowledge_sources=[wf.as_knowledge_source()], tools=[wf.as_tool()])
    await wf.create_rule("refund.md", {"title": "Refunds"}, "They take nine days.")

    assert "nine days" not in str((await clerk.kickoff("How long is a refund?")).messages) + str(server.requests)

    await publish(wf, "refund.md")
    await wf.update_rule("refund.md", content="They take ninety days.")
    server.script(Chat(calls=[("search_rules", {"query": "refund"})]), "Done")
    await clerk.kickoff("How long is a refund?")
    assert str(server.requests[-1]).count("nine days") == 2
    assert "ninety" not in str(server.requests)


async def test_a_source_and_a_tool_can_be_kept_to_tags(wf, repo):
    commit(repo, {"open.md": "---\ntags: public\n---\nBees are welcome."})

    snippets = await Knowledge([wf.as_knowledge_source(tags=["public"])]).query("bees")

    assert [snippet.source for snippet in snippets] == ["open.md"]
    assert await wf.as_tool(tags=["public"]).arun("bees") == "# open (open.md)\nBees are welcome."
