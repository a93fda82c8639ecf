// OpenAI's Node client against the scripted model at the URL given.

import assert from "node:assert/strict";
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "key", maxRetries: 0 });
const request = { model: "any", messages: [{ role: "user", content: "hi" }] };
const add = { name: "add", parameters: { type: "object", properties: { a: { type: "integer" } } } };

assert.equal((await client.chat.completions.create(request)).choices[0].message.content, "Hello world");
assert.equal(await client.chat.completions.stream(request).finalContent(), "Hello world");
for (const stream of [false, true]) {
  const added = [];
  const run = ({ a }) => added.push(a);
  const tools = [{ type: "function", function: { ...add, function: run, parse: JSON.parse } }];
  assert.equal(await client.chat.completions.runTools({ ...request, tools, stream }).finalContent(), "Done.");
  assert.deepEqual(added, [1, 2]);
}

const asked = { model: "any", input: "hi", tools: [{ type: "function", ...add }] };
for (const response of [await client.responses.create(asked), await client.responses.stream(asked).finalResponse()]) {
  assert.deepEqual(response.output.slice(2).map((call) => call.arguments), ['{"a":1}', '{"a":2}']);
}
assert.equal((await client.completions.create({ model: "any", prompt: "A" })).choices[0].text, "Hello world");
