// Makes ERNIE-Image pictures with stable-diffusion.cpp, for `cargo xtask compare`. It prints `step SECONDS` for each step and
// `vae SECONDS` for each decode, and the library's log goes to stderr. docs/contributing/cpu-benchmarks.md has the build.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "stable-diffusion.h"

enum { BACKEND = 1, KERNELS, TRANSFORMER, ENCODER, VAE, PROMPT, SIDE, STEPS, PICTURES, THREADS, ARGUMENT_COUNT };

// The library has no callback for the VAE, and logs its time only to 10 ms, so the clock is read at the messages around it.
static void on_log(enum sd_log_level_t level, const char *text, void *unused) {
    static int64_t decode_start;
    if (strstr(text, "decoding 1 latents")) decode_start = ggml_time_us();
    if (strstr(text, "latent 1 decoded")) printf("vae %f\n", (ggml_time_us() - decode_start) / 1e6);
    fputs(text, stderr);
}

// Loading reports its progress here too, with tensors for steps.
static void on_progress(int step, int steps, float seconds, void *sample_steps) {
    if (step > 0 && steps == *(int *)sample_steps) printf("step %f\n", seconds);
}

// Prints nothing if there is no such device.
static void print_first_vulkan_device(void) {
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_name("Vulkan0");
    if (device) puts(ggml_backend_dev_description(device));
}

static sd_ctx_t *open_model(char **args) {
    bool is_flash = strcmp(args[KERNELS], "flash") == 0;
    // The encoder is not timed, and its embeddings become one F32 tensor of 1.6 GB, which some devices cannot hold.
    bool is_vulkan = strcmp(args[BACKEND], "vulkan") == 0;
    sd_ctx_params_t model;
    sd_ctx_params_init(&model);
    model.backend = is_vulkan ? "te=cpu,diffusion=vulkan0,vae=vulkan0" : "cpu";
    model.diffusion_model_path = args[TRANSFORMER];
    model.llm_path = args[ENCODER];
    model.vae_path = args[VAE];
    model.n_threads = atoi(args[THREADS]);
    model.diffusion_flash_attn = is_flash;
    model.vae_conv_direct = is_flash;
    return new_sd_ctx(&model);
}

int main(int count, char **args) {
    if (count == 2 && strcmp(args[1], "vulkan-name") == 0) {
        print_first_vulkan_device();
        return 0;
    }
    if (count != ARGUMENT_COUNT) {
        fprintf(stderr, "usage: %s cpu|vulkan default|flash TRANSFORMER ENCODER VAE PROMPT SIDE STEPS PICTURES THREADS\n", args[0]);
        fprintf(stderr, "       %s vulkan-name\n", args[0]);
        return 2;
    }
    int steps = atoi(args[STEPS]);
    ggml_time_init();
    sd_set_log_callback(on_log, NULL);
    sd_set_progress_callback(on_progress, &steps);
    sd_ctx_t *context = open_model(args);
    if (!context) return 1;

    sd_img_gen_params_t request;
    sd_img_gen_params_init(&request);
    request.prompt = args[PROMPT];
    request.width = request.height = atoi(args[SIDE]);
    request.seed = 1;
    request.sample_params.sample_steps = steps;
    request.sample_params.guidance.txt_cfg = 1.0f;
    for (int picture = 0; picture < atoi(args[PICTURES]); picture++) {
        sd_image_t *image = generate_image(context, &request);
        if (!image) return 1;
        free(image->data);
        free(image);
    }
    free_sd_ctx(context);
    return 0;
}
