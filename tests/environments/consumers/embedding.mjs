// Prints the embeddings that transformers.js gets from an ONNX folder as it is: node embedding.mjs FOLDER TEXTS
import { createRequire } from "node:module";
import path from "node:path";

const [folder, texts] = process.argv.slice(2);
const library = createRequire(path.join(process.env.TOOLCHAIN_NODE, "package.json"))("@huggingface/transformers");
library.env.allowRemoteModels = false;
library.env.localModelPath = path.dirname(folder);

const name = path.basename(folder);
const tokenizer = await library.AutoTokenizer.from_pretrained(name);
const model = await library.AutoModel.from_pretrained(name, { subfolder: "", dtype: "fp32" });
const { sentence_embedding } = await model(tokenizer(JSON.parse(texts), { padding: true, truncation: true }));
console.log(JSON.stringify(sentence_embedding.tolist()));
