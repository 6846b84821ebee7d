# An lm-eval task for comparing back ends; docs/api.md has the commands. Run it from the
# repository's root. The questions are model-written and model-labelled.
task: kvrelay_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/proxy/api/multiple_choice/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
