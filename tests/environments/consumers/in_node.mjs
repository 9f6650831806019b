// Opens a folder with transformers.js, and prints what the model answers: node in_node.mjs TASK FOLDER DTYPE TEXTS
import { createRequire } from "node:module";
import path from "node:path";

const [task, folder, dtype, texts] = process.argv.slice(2);
const library = createRequire(path.join(process.env.TOOLCHAIN_NODE, "package.json"))("@huggingface/transformers");
library.env.allowRemoteModels = false;
library.env.localModelPath = path.dirname(folder);

const name = path.basename(folder);
const tokenizer = await library.AutoTokenizer.from_pretrained(name);
if (task === "embeddings") {
  const model = await library.AutoModel.from_pretrained(name, { dtype });
  const outputs = await model(tokenizer(JSON.parse(texts), { padding: true }));
  console.log(JSON.stringify({ last_hidden_state: outputs.last_hidden_state.tolist() }));
} else {
  const auto = task === "seq2seq" ? library.AutoModelForSeq2SeqLM : library.AutoModelForCausalLM;
  const model = await auto.from_pretrained(name, { dtype });
  const tokens = [];
  for (const text of JSON.parse(texts)) {
    const all = await model.generate({ ...tokenizer(text), max_new_tokens: 8, min_new_tokens: 8, do_sample: false });
    tokens.push(all.tolist()[0].slice(-8).map(Number));
  }
  console.log(JSON.stringify({ tokens }));
}
