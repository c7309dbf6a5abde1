"""The model behind the routes: its names, and the path from a request body to submitted jobs."""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING, Any

from edgeinfer.common.errors import ContextLengthError
from edgeinfer.common.hardware import get_available_memory
from edgeinfer.common.options import format_value
from edgeinfer.common.results import Chunk, Stats
from edgeinfer.entrypoints.server.admission import AdmissionController
from edgeinfer.entrypoints.server.engine_loop import EngineLoop
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.health import FailureTracker
from edgeinfer.entrypoints.server.metrics import Metrics
from edgeinfer.entrypoints.server.payloads import parse_json_object
from edgeinfer.entrypoints.server.prompt_logprobs import compute_prompt_logprobs
from edgeinfer.entrypoints.server.protocol import (
    APIRequest,
    PromptDetails,
    PromptInput,
    ProtocolAdapter,
    ResponseContext,
)
from edgeinfer.entrypoints.server.request_group import ChoiceChunk, RequestGroup
from edgeinfer.entrypoints.server.request_options import build_cache_options, build_options, offset_seed
from edgeinfer.entrypoints.server.settings import MAX_CHARACTERS_PER_TOKEN, Settings
from edgeinfer.entrypoints.server.worker_pool import WorkerPool

if TYPE_CHECKING:
    from edgeinfer.api.model import Model

_BYTES_PER_LOGPROB = 500  # A dict of a token's text, logprob and bytes, plus its JSON.
_LARGE_BODY_BYTES = 256 * 2**10


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.model_names = [name for name in settings.model_names if name != "*"]
        self.context_length = model.engine.info.context_length
        self.start_timestamp = int(time.time())
        memory_budget = max(get_available_memory() // 4, 2 * settings.max_body_mib << 20)
        self.admission = AdmissionController(settings.max_queue, memory_budget)
        self.metrics = Metrics(model, self.admission)
        self.failures = FailureTracker()
        self._tokenizer = model.engine.info.tokenizer
        self._template_variables = self._tokenizer.template_variables if self._tokenizer else set()
        self._stop_token_ids = model.engine.info.stop_token_ids
        self._text_pool = WorkerPool(2, "edgeinfer-text")
        # Each kind of work that can take seconds and much memory has one thread, and delays no other kind.
        self._large_body_pool = WorkerPool(1, "edgeinfer-large-bodies")
        self._image_pool = WorkerPool(1, "edgeinfer-images")
        self._logprob_pool = WorkerPool(1, "edgeinfer-logprobs")

    def start_engine_loop(self) -> None:
        self.engine_loop = EngineLoop(self.model.scheduler, self.settings.step_timeout)

    def abort_all_requests(self) -> None:
        for group in self.admission.groups:
            error = APIError(503, "the server is shutting down", hint="send the request again", code="shutting_down")
            group.abort_request(error)

    def close(self) -> None:
        self.abort_all_requests()
        for pool in (self._text_pool, self._large_body_pool, self._image_pool, self._logprob_pool):
            pool.close()
        self.engine_loop.stop_thread()

    def check_health(self) -> None:
        """Raises a 503 if the engine thread has crashed or hangs, or if requests keep failing."""
        self.engine_loop.check_responsive()
        self.failures.check_healthy()

    def resolve_model_name(self, requested_name: str) -> str:
        """Returns the listed name to report for `requested_name`, whose case and owner are optional."""
        if requested_name in self.model_names:
            return requested_name
        accepted_names = {"", "default"}
        for name in self.model_names:
            accepted_names |= {name.lower(), name.lower().rpartition("/")[2]}
        if requested_name.lower() not in accepted_names and "*" not in self.settings.model_names:
            raise APIError(
                404,
                f"the model {format_value(requested_name)} is not served here",
                hint=f"ask for {self.model_names[0]!r}, or add it with --name",
                param="model",
                code="model_not_found",
            )
        return self.model_names[0]

    def redact_paths(self, error: APIError) -> APIError:
        """Returns a copy of `error` with the model's name instead of its directory."""
        message = str(error).replace(str(self.model.engine.info.directory.absolute()), self.model_names[0])
        return APIError(error.status, message, param=error.param, code=error.code)

    async def parse_request(self, body: bytearray, adapter: ProtocolAdapter, group: RequestGroup) -> APIRequest:
        """Admits a request whose body has arrived, and parses it. `body` is emptied to free its memory."""
        self.engine_loop.check_responsive()
        self.admission.reserve_slots(group, 1)
        group.body_bytes = len(body)
        request = await self._select_text_pool(group).run_task(self._parse_body, body, adapter)
        body.clear()
        self.admission.reserve_slots(group, request.choice_count)
        return request

    async def submit_request(self, request: APIRequest, group: RequestGroup) -> ResponseContext:
        """Submits a job for each choice. Their chunks then arrive in `group.output_queue`."""
        model_name = self.resolve_model_name(request.model_name)
        options = build_options(request, self.settings.default_options, self._template_variables)
        group.stream = request.stream
        details = [await self._get_prompt_details(prompt, request, group) for prompt in request.prompts]
        if options.get("max_new_tokens") == 0:
            group.output_queue.put_nowait(_create_empty_completions(details, request.choices_per_prompt))
        else:
            await self._submit_jobs(request, options, group)
            self.engine_loop.add_group(group)
        return ResponseContext(request, model_name, self._tokenizer, self._stop_token_ids, details)

    def release_request(self, group: RequestGroup) -> None:
        group.cancel_jobs()
        self.admission.release_reservation(group)
        self.engine_loop.wake_thread()  # The next step frees the KV cache of the cancelled jobs.

    def _select_text_pool(self, group: RequestGroup) -> WorkerPool:
        return self._large_body_pool if group.body_bytes > _LARGE_BODY_BYTES else self._text_pool

    def _parse_body(self, body: bytearray, adapter: ProtocolAdapter) -> APIRequest:
        request = adapter.parse_request(parse_json_object(body), self.settings.max_images)
        self.admission.check_slot_limit(request.choice_count)  # Before the loop over what may be a million prompts.
        for prompt in request.prompts:
            character_count = _count_characters([prompt.content, request.options.get("chat_template_kwargs")])
            if character_count > self.context_length * MAX_CHARACTERS_PER_TOKEN:
                raise self._create_context_error(f"{character_count} characters")
        return request

    def _create_context_error(self, prompt_size: str) -> ContextLengthError:
        reason = f"the prompt has {prompt_size}, too many for a context of {self.context_length} tokens"
        return ContextLengthError(reason, hint="shorten it")

    async def _submit_jobs(self, request: APIRequest, options: dict[str, Any], group: RequestGroup) -> None:
        """Submits one job for each turn in the pool, so that other requests are prepared in between."""
        pool = self._image_pool if request.has_images else self._select_text_pool(group)
        for choice_index in range(request.choice_count):
            prompt_index, offset = divmod(choice_index, request.choices_per_prompt)
            prompt = request.prompts[prompt_index]
            job_options = offset_seed(options, offset) | prompt.options
            byte_count = await pool.run_task(self._submit_job, prompt.content, job_options, choice_index, group)
            self.admission.reserve_bytes(group, byte_count)

    def _submit_job(self, prompt: Any, options: dict[str, Any], choice_index: int, group: RequestGroup) -> int:
        """Returns the bytes to reserve: the job's prompt, and the logprobs that an unstreamed response accumulates."""
        job = self.model.submit(prompt, group=group, **options)
        group.add_job(choice_index, job)
        self.engine_loop.wake_thread()
        logprob_count = 0
        if "logprobs" in options and not group.stream:
            free_tokens = self.context_length - job.prompt_tokens
            logprob_count = min(options.get("max_new_tokens", free_tokens), free_tokens) * (options["logprobs"] + 1)
        return job.prompt_bytes + logprob_count * _BYTES_PER_LOGPROB

    async def _get_prompt_details(self, prompt: PromptInput, request: APIRequest, group: RequestGroup) -> PromptDetails:
        if not request.return_prompt_tokens:
            return PromptDetails()
        details = await self._select_text_pool(group).run_task(self._tokenize_prompt, prompt)
        if request.return_prompt_logprobs:
            token_count = len(details.token_ids)
            if token_count > self.context_length:
                raise self._create_context_error(f"{token_count} tokens")
            top_count = request.options["logprobs"]
            logprob_count = request.choices_per_prompt * token_count * (top_count + 1)
            self.admission.reserve_bytes(group, logprob_count * _BYTES_PER_LOGPROB)
            details.logprobs = await self._logprob_pool.run_task(
                compute_prompt_logprobs, self.model, details.token_ids, top_count, build_cache_options(request), group
            )
        return details

    def _tokenize_prompt(self, prompt: PromptInput) -> PromptDetails:
        """`prompt` holds text or token ids."""
        details = PromptDetails(token_ids=self.model.tokenize(prompt.content, chat=False, **prompt.options))
        if isinstance(prompt.content, str):
            details.text = prompt.content
        elif self._tokenizer:
            details.text = self._tokenizer.decode(details.token_ids, skip_special_tokens=False)
        return details


def _create_empty_completions(prompts: list[PromptDetails], choices_per_prompt: int) -> list[ChoiceChunk]:
    """Returns a final chunk without tokens for each choice."""
    output = []
    for choice_index in range(len(prompts) * choices_per_prompt):
        stats = Stats(prompt_tokens=len(prompts[choice_index // choices_per_prompt].token_ids), cached_tokens=0)
        output.append(ChoiceChunk(choice_index, Chunk("", [], finish_reason="length", stats=stats)))
    return output


def _count_characters(value: object) -> int:
    """Returns the length of `value` as JSON, without its images and embeddings."""
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=lambda _: ""))
