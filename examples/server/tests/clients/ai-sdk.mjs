// The Vercel AI SDK against the scripted model at the URL given.

import assert from "node:assert/strict";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, isStepCount, streamText, tool } from "ai";
import { z } from "zod";

const bodies = [];
const openai = createOpenAI({
  baseURL: process.argv[2],
  apiKey: "key",
  fetch: (url, request) => (bodies.push(request.body), fetch(url, request)),
});

// The default provider uses responses, and refers to earlier answers by their ids.
for (const model of [openai("any"), openai.chat("any")]) {
  for (const generate of [generateText, streamText]) {
    const messages = [{ role: "user", content: "hi" }];
    const first = await generate({ model, messages, maxRetries: 0 });
    assert.equal(await first.text, "Hello world");
    messages.push(...(await first.response).messages, { role: "user", content: "cut \ud83d" });
    const second = await generate({ model, messages, maxRetries: 0 });
    assert.equal(await second.text, "Hello world");
    assert.equal(bodies.at(-1).includes("item_reference"), model.provider === "openai.responses");
    // With a token for each byte: `assistant::Hello world`, `user::cut ` with U+FFFD, and two markers for each.
    assert.equal((await second.usage).inputTokens - (await first.usage).inputTokens, 22 + 13 + 4);

    const added = [];
    const add = tool({ inputSchema: z.object({ a: z.number() }), execute: ({ a }) => added.push(a) });
    const steps = await generate({ model, prompt: "sum", tools: { add }, stopWhen: isStepCount(3), maxRetries: 0 });
    assert.equal(await steps.text, "Done.");
    assert.deepEqual(added, [1, 2]);
  }
}
