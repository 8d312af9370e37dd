-- Kimi K2 is DeepSeek-V3 under another name, for which transformers needs the code in its folder.
return { extends = "deepseek_v3" }
