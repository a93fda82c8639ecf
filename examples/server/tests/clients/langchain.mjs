// LangChain's client against the scripted model at the URL given.

import assert from "node:assert/strict";
import { HumanMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import { ChatOpenAI, OpenAI } from "@langchain/openai";
import { z } from "zod";

const settings = { model: "any", apiKey: "key", maxRetries: 0, configuration: { baseURL: process.argv[2] } };
const add = tool(({ a }) => `${a + 1}`, { name: "add", description: "Adds 1.", schema: z.object({ a: z.number() }) });

for (const useResponsesApi of [false, true]) {
  const model = new ChatOpenAI({ ...settings, useResponsesApi });
  let streamed = "";
  for await (const chunk of await model.stream("hi")) streamed += chunk.text;
  assert.equal(streamed, "Hello world");

  const question = new HumanMessage("sum");
  const turn = await model.bindTools([add]).invoke([question]);
  assert.deepEqual(turn.tool_calls.map((call) => call.args), [{ a: 1 }, { a: 2 }]);
  const results = await Promise.all(turn.tool_calls.map((call) => add.invoke(call)));
  assert.equal((await model.bindTools([add]).invoke([question, turn, ...results])).text, "Done.");

  const moody = model.withStructuredOutput(z.object({ mood: z.enum(["calm"]) }));
  assert.deepEqual(await moody.invoke("mood"), { mood: "calm" });
}
assert.equal(await new OpenAI(settings).invoke("A"), "Hello world");
