"""The chat loop of the `null` harness, run in this process.

verifiers 0.4 downloads uv and packages for that loop, and then starts an interpreter for each turn of each episode.
"""

import sys
from argparse import Namespace
from contextlib import AsyncExitStack
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE

__all__ = ["ChatHarness"]  # Where verifiers looks for a harness.

_ID = "forge_chat"
# The loop's modules use each other's names without importing them, so they work only as this one script.
_program: dict[str, Any] = {"__name__": _ID}
exec(CHAT_PROGRAM_SOURCE, _program)


def in_process(config: vf.HarnessConfig) -> vf.HarnessConfig:
    sys.modules[_ID] = sys.modules[__name__]  # A harness's id is the name of a module, and cannot have dots.
    return config.model_copy(update={"id": _ID})


class ChatHarness(NullHarness):
    async def setup(self, runtime: vf.Runtime) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        arguments = Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(loopback_client())
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, max_retries=0)
            tools, dispatch, connections = await _program["connect_mcp"]({"mcpServers": servers}, stack)
            chat = _program["Compactor"](client, ctx.model, tools, enabled=False, threshold=None)
            try:
                await _program["run_chat_loop"](arguments, chat, messages_of(data), dispatch, connections, http)
            except SystemExit as error:  # It would end the other episodes of this process.
                raise ConnectionError("the chat loop lost its connection") from error.__cause__
        return vf.ProgramResult(0, "", "")


def loopback_client() -> Any:
    """A client for plain HTTP. Loading certificates would cost more than all the rest of an episode."""
    return httpx.AsyncClient(verify=False, trust_env=False, timeout=None)


def messages_of(data: vf.TaskData) -> list[dict[str, Any]]:
    prompt = [vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt or []
    system = [vf.SystemMessage(content=data.system_prompt)] if data.system_prompt else []
    return [message_to_wire(message) for message in (*system, *prompt)]
