#include "engine/cli/options/foreign_options.h"

#include <fnmatch.h>
#include <string.h>

#include "base/numbers.h"
#include "base/path.h"

#define NOT_NEEDED "remove, as Tessera has no need of it"
#define OPTIMIZERS "use --optimizer adamw, lamb or muon; --optimizer-state bf16 makes it smaller"
#define NOT_SUPPORTED "not supported; remove, and the run goes without"

/* The keys are globs, with spaces between. The first row that matches counts. */
// clang-format off
static const struct {
    const char *keys, *hint;
} names[] = {
    {"base_model model_name_or_path", "use --model"},
    {"overrides_of_model_config model_init_kwargs", "use --model-set KEY=VALUE"},
    {"tokenizer_config", "use --tokenizer"},
    {"output_dir", "use --out for the run, and --export for the model"},
    {"resume_from_checkpoint auto_resume_from_checkpoints",
     "the same command resumes; --resume PATH takes another checkpoint"},
    {"revision_of_model model_revision", "download that revision, and give its folder as --model"},

    {"datasets dataset_name pretraining_dataset",
     "use --data PATH, of local files, and --column FIELD=COLUMN if their columns have other names"},
    {"dataset_config dataset_train_split", "give that part's files as --data"},
    {"test_datasets dataset_test_split eval_dataset", "use --eval-data PATH"},
    {"val_set_size", "use --split, such as 95,5 for 0.05"},
    {"dataset_text_field", "use --field"},
    {"sequence_len max_length max_seq_length", "use --seq-len"},
    {"truncation_mode", "an example that is longer than --seq-len keeps its start"},
    {"sample_packing eval_sample_packing eval_packing", "use --packing off|on, which is on by default"},
    {"shuffle_merged_datasets shuffle_dataset train_sampling_strategy", "use --shuffle off|on"},
    {"data_seed", "use --seed"},
    {"chat_template_jinja chat_template_path", "use --chat-template FILE"},
    {"chat_template_kwargs", "use --template-var KEY=VALUE"},
    {"train_on_inputs assistant_only_loss completion_only_loss roles_to_train",
     "use --train-on assistant|last|all; the default trains on the answers alone"},
    {"special_tokens", "use --add-token TEXT for a new one, and --eos; no pad token is needed"},
    {"eos_token", "use --eos"},

    {"lora_r", "use --lora-rank"},
    {"use_peft", "use --lora-rank N"},
    {"lora_target_modules", "use --lora-targets A,B"},
    {"lora_target_linear", "use --lora-targets all-linear"},
    {"lora_target_parameters", "use --lora-targets, which also takes experts.gate_up_proj,experts.down_proj"},
    {"lora_modules_to_save", "use --train-also PATTERN"},
    {"peft_use_rslora use_rslora", "use --rslora"},
    {"lora_model_dir", "use --adapter DIR"},
    {"merge_lora", "use --export-format model, which is the default"},
    {"load_in_4bit bnb_4bit_quant_type", "use --frozen-dtype nf4"},
    {"qat", "use --quantize-weights BITS, with --quantize-group and --quantize-activations"},
    {"load_in_8bit", "8 bits are not supported; --frozen-dtype nf4 takes 4"},
    {"loraplus_lr_ratio", "use --lr-factor '*lora_B*=X'"},
    {"unfrozen_parameters", "use --freeze '*' with --train-also PATTERN, which are globs"},
    {"peft_trainable_token_indices", "the rows of --add-token are trained"},

    {"num_epochs num_train_epochs", "use --epochs"},
    {"max_steps train_iters", "use --steps"},
    {"train_samples", "use --samples"},
    {"train_tokens", "use --tokens"},
    {"lr_warmup_iters lr_warmup_samples lr_warmup_tokens lr_warmup_fraction",
     "use --warmup-steps, --warmup-samples, --warmup-tokens or --warmup-fraction"},
    {"lr_decay_iters lr_decay_samples lr_decay_tokens",
     "use --decay-steps, --decay-samples or --decay-tokens, which do not include the warm-up"},
    {"rampup_batch_size", "use --batch-ramp-from with --batch-ramp-samples; there are eight stages"},
    {"micro_batch_size per_device_train_batch_size gradient_accumulation_steps batch_size",
     "use --global-batch, which is sequences a step over all ranks, and --micro-batch if need be"},
    {"eval_batch_size per_device_eval_batch_size auto_find_batch_size",
     "--micro-batch is chosen to fit, and serves evaluation too"},
    {"learning_rate", "use --lr"},
    {"lr_scheduler lr_scheduler_type lr_scheduler_kwargs", "use --schedule"},
    {"cosine_min_lr_ratio", "use --min-lr, which is a rate and not a ratio"},
    {"warmup_ratio", "use --warmup-fraction"},
    {"optim optim_args", OPTIMIZERS},
    {"adam_beta1", "use --beta1"},
    {"adam_beta2", "use --beta2"},
    {"adam_epsilon", "use --eps"},
    {"max_grad_norm", "use --grad-clip"},
    {"router_aux_loss_coef", "use --model-set router_aux_loss_coef=X"},
    {"moe_aux_loss_coeff",
     "use --model-set router_aux_loss_coef=X, where X is this times the layers with experts, over "
     "the experts that a token takes"},

    {"bf16 bfloat16 fp16 float16 dtype torch_dtype", "use --precision fp32|bf16|fp8|fp16; bf16 is the default"},
    {"initial_loss_scale init_loss_scale initial_scale_power min_loss_scale loss_scale_window hysteresis",
     "--precision fp16 finds its loss scale as PyTorch does; --loss-scale X fixes it"},
    {"reduce_dtype mixed_precision_reduce communication_data_type grad_reduce_in_bf16 "
     "*reduce_scatter_with_fp32_accumulation", "use --grad-reduce-dtype bf16; fp32 is the default"},
    {"accumulate_allreduce_grads_in_fp32 grad_reduce_in_fp32",
     "gradients are accumulated and sent in fp32 by default; see --grad-dtype and --grad-reduce-dtype"},
    {"gradient_checkpointing* activation_checkpointing", "use --recompute, which is chosen to fit by default"},
    {"activation_offloading", "use --offload activations"},
    {"attn_implementation flash_attention sdp_attention xformers_attention",
     "--attention takes the fastest kernel by default"},
    {"fsdp fsdp_config fsdp_version deepspeed", "ranks shard by default; see --nproc, --shard and --offload"},
    {"tensor_parallel_size tensor_model_parallel_size tensor_parallel_degree autotp_size tp_size",
     "use --tensor-parallel"},
    {"context_parallel_size context_parallel_degree sequence_parallel_size sequence_parallel_degree "
     "ulysses_sequence_parallel_size ds_sequence_parallel_size cp_size sp_size", "use --context-parallel"},
    {"cp_comm_type context_parallel_rotate_method ring_attn_func heads_k_stride",
     "--context-parallel trades tokens for heads by all-to-all, and has no other method"},
    {"sequence_parallel", "--tensor-parallel always splits the tokens between its matmuls too"},
    {"tp_comm_overlap enable_async_tensor_parallel overlap_grad_reduce overlap_param_gather use_nccl_ub",
     "remove; exchanges run beside compute, in registered buffers, without being asked"},
    {"pipeline_model_parallel_size pipeline_parallel_size pipeline_parallel_degree pipe_parallel_size "
     "num_stages pp_size", "use --pipeline-parallel"},
    {"virtual_pipeline_model_parallel_size num_virtual_stages_per_pipeline_rank", "use --pipeline-chunks"},
    {"num_layers_per_virtual_pipeline_stage pipeline_parallel_layers_per_stage",
     "use --pipeline-chunks N, where N is the layers over this and over the pipeline's ranks"},
    {"pipeline_parallel_schedule",
     "--pipeline-parallel follows 1F1B, which --pipeline-chunks 2 or more interleaves"},
    {"pipeline_parallel_microbatch_size", "use --micro-batch"},
    {"pipeline_parallel_split_points pipeline_parallel_*_stage_less_layers pipeline_model_parallel_layout "
     "decoder_*_pipeline_num_layers account_for_*_in_pipeline_split partition_method",
     "--pipeline-parallel balances its stages by their cost, the embedding and the head included"},
    {"data_parallel_shard_degree dp_shard_size", "use --shard"},
    {"data_parallel_replicate_degree dp_replicate_size", "use --shard; the ranks that are left over replicate"},
    {"fsdp_reshard_after_forward", "use --reshard-after-forward"},
    {"expert_parallel_size expert_model_parallel_size expert_parallel_degree", "use --expert-parallel"},
    {"gpu_memory_limit max_memory", "use --device-memory"},
    {"use_cpu", "use --device cpu"},
    {"full_determinism", "use --deterministic"},
    {"ddp_timeout", "use --timeout"},
    {"dataset_num_proc dataset_processes", "use --threads"},

    {"eval_steps evals_per_epoch eval_strategy evaluation_strategy", "use --eval-every N, in steps"},
    {"do_eval eval_on_start", "a run with --eval-data is evaluated, before step 1 too"},
    {"load_best_model_at_end metric_for_best_model greater_is_better", "use --keep-best with --export-best"},
    {"early_stopping_patience", "--keep-best keeps the best step, and --target-loss ends a run"},
    {"save_steps saves_per_epoch save_strategy", "use --save-every N, in steps"},
    {"save_total_limit", "use --keep"},
    {"logging_steps logging_strategy", "use --log-every N"},
    {"report_to use_tensorboard use_wandb wandb_* mlflow_* use_comet comet_* trackio_*",
     "remove; a run writes metrics.jsonl, and events for --tensorboard"},
    {"push_to_hub hub_*", "nothing is uploaded; --export writes a folder that can be"},
    {"profiler_steps", "use --profile A:B"},

    {"use_dora peft_use_dora peft_layers_* peft_layer_replication peft_init_lora_weights "
     "relora* neftune_noise_alpha label_smoothing_factor gptq rl "
     "group_by_length save_only_model use_bnb_nested_quant loss_type", NOT_SUPPORTED},
    {"model_type tokenizer_type tokenizer_use_fast trust_remote_code strict plugins tf32 pad_token "
     "pad_to_sequence_len pad_to_multiple_of padding_free packing_strategy sample_packing_* "
     "dataset_prepared_path dataset_streaming dataloader_* remove_unused_columns lora_task_type "
     "lora_fan_in_fan_out lora_*_kernel liger_* use_liger_kernel flash_attn_* torch_compile* "
     "bnb_4bit_quant_storage ddp_* local_rank device_map low_cpu_mem_usage save_safetensors "
     "do_train run_name dataset_kwargs", NOT_NEEDED},
};

/* The values are globs too. `own_file` is what, after the value, makes it a path of the user's. */
static const struct {
    const char *option, *values, *own_file, *hint;
} values[] = {
    {"adapter", "lora", "/adapter_config.json",
     "use --lora-rank N; --adapter takes the folder of a trained adapter"},
    {"adapter", "qlora", "/adapter_config.json",
     "use --lora-rank N with --frozen-dtype nf4; --adapter takes the folder of a trained adapter"},
    {"chat-template", "tokenizer_default", "", "use --chat-template auto, which is the default"},
    {"chat-template", "tokenizer_default_fallback_* jinja alpaca inst cohere gemma phi_3 deepseek_v2 "
     "jamba qwen3", "",
     "--chat-template takes the model's own by default, or else chatml, llama3 or a Jinja file"},
    {"optimizer", "adamw_* paged_* adafactor lion_* sgd", NULL, OPTIMIZERS},
    {"tokens", "<* \\[*", NULL, "use --add-token TEXT; --tokens is the length of the run"},
    {"warmup-steps", "0.*", NULL, "use --warmup-fraction for a share of the run"},
};
// clang-format on

static bool matches_any(const char *globs, const char *text) {
    for (size_t length; *globs; globs += length + strspn(globs + length, " ")) {
        length = strcspn(globs, " ");
        if (fnmatch(path_format("%.*s", (int)length, globs).text, text, 0) == 0)
            return true;
    }
    return false;
}

const char *foreign_name_hint(const char *name) {
    Path key = path_format("%s", name);
    for (char *at = key.text; (at = strchr(at, '-'));)
        *at = '_';
    for (int i = 0; i < COUNT_OF(names); i++)
        if (matches_any(names[i].keys, key.text))
            return names[i].hint;
    return NULL;
}

const char *foreign_value_hint(const char *option, const char *value) {
    for (int i = 0; i < COUNT_OF(values); i++)
        if (strcmp(option, values[i].option) == 0 && matches_any(values[i].values, value) &&
            !(values[i].own_file &&
              path_exists(path_format("%s%s", value, values[i].own_file).text)))
            return values[i].hint;
    return NULL;
}
