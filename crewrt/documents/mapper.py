"""MapLLM: put a question to each chunk of a document, and combine the answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypedDict, Unpack

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf

from crewrt.agents.fields import ModelChoice
from crewrt.definition import Definition
from crewrt.documents.output import MapOutput, ReduceOutput, ReduceState
from crewrt.documents.shapes import as_model
from crewrt.documents.templates import TEMPLATES, Template, template_for
from crewrt.documents.work import Fold, Map, PromptedTree, Tree, Work
from crewrt.errors import ConfigurationError, ResumeMismatchError
from crewrt.knowledge.loaders import Loader
from crewrt.llm.model import LLM, as_llm
from crewrt.resources import lock_for
from crewrt.runnable import Runnable, as_checkpoint
from crewrt.runtime.journal import Journal
from crewrt.runtime.scope import host_scope
from crewrt.threads import in_thread

Structure = type[BaseModel] | Mapping[str, Any] | None
Callback = Callable[[ReduceState, Any], Any]


class RunOptions(TypedDict, total=False):
    run_id: str | None
    context: Any
    budget: Any


class MapLLM(Definition):
    loader: InstanceOf[Loader]
    llm: ModelChoice = None
    checkpoint: Annotated[Any, BeforeValidator(as_checkpoint)] = None
    verbose: bool = False
    max_concurrency: int = Field(default=8, ge=1)
    max_output_retries: int = Field(default=2, ge=0)
    """How often an answer that does not fit `response_format` is asked for again."""
    merge_characters: int = Field(default=16_000, ge=1)
    """How much goes into one merge of the tree, which always takes at least two digests."""

    def __init__(self, loader: Loader, **fields: Any) -> None:
        if not isinstance(loader, Loader):
            raise ConfigurationError("MapLLM takes a loader, as in MapLLM(FileLoader(path)) or StringLoader(text).")
        super().__init__(loader=loader, **fields)

    @cached_property
    def model(self) -> LLM:
        return as_llm(self.llm)

    async def map(
        self,
        prompt: str | None = None,
        *,
        template: str | Template | None = None,
        response_format: Structure = None,
        resume: str | None = None,
        **options: Unpack[RunOptions],
    ) -> MapOutput:
        """Each chunk's digest, in order. To continue a saved run, make the same call with its id as `resume`."""
        job = self.mapping(prompt, template=template, response_format=response_format)
        return await job.start_or_resume(resume, options)

    async def reduce(
        self,
        digest_prompt: str | None = None,
        reduce_prompt: str | None = None,
        *,
        template: str | Template | None = None,
        callback: Callback | None = None,
        initial: Any = "",
        max_iterations: int | None = None,
        response_format: Structure = None,
        resume: str | None = None,
        **options: Unpack[RunOptions],
    ) -> ReduceOutput:
        """One result. `callback(state, digest)` takes the digests in order; without one they are merged as a tree."""
        job = self.reducing(
            digest_prompt,
            reduce_prompt,
            template=template,
            callback=callback,
            initial=initial,
            max_iterations=max_iterations,
            response_format=response_format,
        )
        return await job.start_or_resume(resume, options)

    def mapping(
        self, prompt: str | None = None, *, template: str | Template | None = None, response_format: Structure = None
    ) -> Job[MapOutput]:
        """`map` as something to run, with `kickoff`, `kickoff_sync`, `stream` and `resume`."""
        return Job(self, Map, _digest_prompt(prompt, template), model=as_model(response_format))

    def reducing(
        self,
        digest_prompt: str | None = None,
        reduce_prompt: str | None = None,
        *,
        template: str | Template | None = None,
        callback: Callback | None = None,
        initial: Any = "",
        max_iterations: int | None = None,
        response_format: Structure = None,
    ) -> Job[ReduceOutput]:
        """`reduce` as something to run."""
        if max_iterations is not None and max_iterations < 1:
            raise ConfigurationError("max_iterations must be at least 1.")
        if not isinstance(reduce_prompt, str | None):
            raise ConfigurationError("reduce_prompt is text. Give a function as callback=.")
        if callback is None and initial != "":
            raise ConfigurationError("initial is where a callback starts accumulating, so it needs callback=.")
        work = Fold if callback else PromptedTree if reduce_prompt else Tree
        if template and work is Tree:
            chosen = template_for(template)
            work, reduce_prompt = Tree if chosen in TEMPLATES.values() else PromptedTree, chosen.reduce
        prompt, model = _digest_prompt(digest_prompt, template), as_model(response_format)
        return Job(self, work, prompt, reduce_prompt, model, callback, initial, max_iterations)


@dataclass(eq=False, repr=False)
class Job[T](Runnable[T]):
    run_kind: ClassVar[str] = "document"
    accepted_options: ClassVar[frozenset[str]] = frozenset({"run_id", "context", "budget", "human_input_provider"})

    mapper: MapLLM
    work: type[Work[T]]
    digest_prompt: str
    reduce_prompt: str | None = None
    model: type[BaseModel] | None = None
    callback: Any = None
    initial: Any = None
    max_iterations: int | None = None
    document: str | None = None
    """The loader's digest, if it was taken before the start."""

    def __post_init__(self) -> None:
        self.checkpoint, self.streaming = self.mapper.checkpoint, False

    @property
    def run_name(self) -> str:
        return self.mapper.loader.name

    async def kickoff(self, first: Any = None, /, **options: Any) -> T:
        """In another run it is known by its content, as documents may share a name, move, and start in any order."""
        job = self
        if host := host_scope():
            async with lock_for(host):  # jobs that look alike must start in the order that they came
                job = replace(self, document=await in_thread(self.mapper.loader.digest))
        return await Runnable.kickoff(job, first, **options)

    kickoff_async = akickoff = kickoff

    def _outline(self) -> Any:
        return [self.mapper.model.model, self.model and list(self.model.model_fields)]

    def plan_run(self, options: Mapping[str, Any]) -> Work[T]:
        if "inputs" in options:
            raise TypeError("Work on a document takes its prompts in mapping() or reducing(), not in kickoff.")
        return self.work(self)

    def _public_class(self) -> type:
        return type(self.mapper)

    def _options_to_resume(self, journal: Journal, options: dict[str, Any]) -> dict[str, Any]:
        options = super()._options_to_resume(journal, options)
        # The other kind has other paths, so no step would differ, and each chunk would be sent again.
        if (begun := next(iter(journal.latest), self.work.kind).partition("/")[0]) != self.work.kind:
            raise ResumeMismatchError(
                f"Run {journal.header['run_id']!r} began as a {begun}, so it can't be resumed as a {self.work.kind}. "
                "Repeat the call or the command that started it."
            )
        return options

    async def start_or_resume(self, resume: str | None, options: Any) -> T:
        if resume is None:
            return await self.kickoff(**options)
        if not isinstance(resume, str) or "run_id" in options:
            raise ConfigurationError("resume takes the run's id, in place of run_id: resume='report-1'.")
        return await self.resume(resume, **options)


def _digest_prompt(prompt: str | None, template: str | Template | None) -> str:
    if not isinstance(prompt, str | None) or not (template or (prompt and prompt.strip())):
        raise ConfigurationError("Say what to do with each chunk: give a prompt as text, or template='facts'.")
    return "\n".join(filter(None, [template_for(template).digest if template else None, prompt]))
