// A small agent on each official Node SDK. It knows the proxy only through the environment.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const schema = { type: "object", properties: { key: { type: "string" } } };
const model = "claude-sonnet-5-6";

async function withAnthropic() {
  const messages = [{ role: "user", content: "go" }];
  const tools = [{ name: "lookup", input_schema: schema }];
  for (;;) {
    const reply = await new Anthropic().messages.stream({ model, max_tokens: 2000, tools, messages }).finalMessage();
    const calls = reply.content.filter((block) => block.type === "tool_use");
    if (!calls.length) return reply.content.at(-1).text;
    const results = calls.map((call) => ({ type: "tool_result", tool_use_id: call.id, content: call.input.key }));
    messages.push({ role: "assistant", content: reply.content }, { role: "user", content: results });
  }
}

function withOpenAI() {
  const lookup = { name: "lookup", description: "", parameters: schema, parse: JSON.parse, function: (input) => input.key };
  const tools = [{ type: "function", function: lookup }];
  const request = { model, max_tokens: 2000, stream: true, stream_options: { include_usage: true }, tools };
  return new OpenAI().chat.completions.runTools({ ...request, messages: [{ role: "user", content: "go" }] }).finalContent();
}

console.log(await withAnthropic(), await withOpenAI());
