//! An INT8 ConvRot file through the command.

use std::path::Path;

use ggdit::Checkpoint;
use ggml_kernels::{Format, Packed};
use serde_json::json;

use crate::support::{DEMO, Folder, QUICK, psnr};

const REST: &str = "--text-encoder encoder.gguf --vae vae.safetensors --seed 1 \
    --width 64 --height 64 --steps 2 --device cpu";

#[derive(Default)]
struct Safetensors {
    header: serde_json::Map<String, serde_json::Value>,
    data: Vec<u8>,
}

impl Safetensors {
    fn add(&mut self, name: &str, dtype: &str, shape: &[usize], bytes: &[u8]) {
        let offsets = [self.data.len(), self.data.len() + bytes.len()];
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        self.header.insert(name.into(), entry);
        self.data.extend(bytes);
    }

    fn add_floats(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        self.add(name, "F32", shape, &Format::F32.encode(values).unwrap());
    }

    /// A weight in INT8, with or without a ConvRot of `group`.
    fn add_int8(
        &mut self,
        name: &str,
        [rows, cols]: [usize; 2],
        values: &[f32],
        group: Option<usize>,
    ) {
        let (mut codes, mut scales) = rounded(values, cols);
        let mut marker = json!({ "format": "int8_tensorwise" });
        if let Some(group) = group {
            // The rotation is its own inverse, so decoding the plain codes as ConvRot rotates them.
            let plain = Packed::new(Format::I8, rows, cols, codes).unwrap();
            let plain = plain.with_scales(scales, 1, cols).unwrap();
            (codes, scales) = rounded(&plain.with_convrot(group).unwrap().decode().unwrap(), cols);
            marker["convrot"] = true.into();
            marker["convrot_groupsize"] = group.into();
        }
        let marker = marker.to_string();
        let layer = name.trim_end_matches(".weight");
        self.add(name, "I8", &[rows, cols], &codes);
        self.add_floats(&format!("{layer}.weight_scale"), &[rows, 1], &scales);
        self.add(
            &format!("{layer}.comfy_quant"),
            "U8",
            &[marker.len()],
            marker.as_bytes(),
        );
    }

    fn bytes(self) -> Vec<u8> {
        let header = serde_json::to_vec(&self.header).unwrap();
        [
            &(header.len() as u64).to_le_bytes()[..],
            &header,
            &self.data,
        ]
        .concat()
    }
}

/// The codes of each row, and its scale.
fn rounded(values: &[f32], cols: usize) -> (Vec<u8>, Vec<f32>) {
    let mut codes = Vec::new();
    let mut scales = Vec::new();
    for row in values.chunks(cols) {
        let scale = row.iter().fold(1e-30, |max, value| value.abs().max(max)) / 127.0;
        codes.extend(row.iter().map(|value| (value / scale).round() as i8 as u8));
        scales.push(scale);
    }
    (codes, scales)
}

/// The demo's transformer with its blocks in INT8, with or without a ConvRot of `group`.
fn demo_in_int8(group: Option<usize>) -> Vec<u8> {
    let demo = Checkpoint::open(Path::new(DEMO).join("transformer-Q4_K_M.gguf")).unwrap();
    let mut file = Safetensors::default();
    for tensor in demo.tensors() {
        let name = tensor.name();
        let values = demo.values(name).unwrap();
        let (true, &[rows, cols]) = (name.starts_with("layers."), tensor.shape()) else {
            file.add_floats(name, tensor.shape(), &values);
            continue;
        };
        file.add_int8(name, [rows, cols], &values, group);
    }
    file.bytes()
}

/// The precision that was used, and the picture.
fn generate(folder: &Folder, model: &str) -> (String, Vec<u8>) {
    let outcome = folder.succeed(&format!(
        "generate star -m {model} {REST} -o out.png --json"
    ));
    let precision = &outcome.json_lines()[0]["precision"];
    (precision.as_str().unwrap().into(), folder.pixels("out.png"))
}

#[test]
fn only_convrot_is_fast_by_default_and_all_give_the_picture() {
    let folder = Folder::with_demo_files();
    folder.write("rotated-turbo.safetensors", demo_in_int8(Some(256)));
    // A name tells nothing.
    folder.write("plain-turbo-convrot.safetensors", demo_in_int8(None));

    // Rounding the weights to INT8 costs far more than `fast` does, so each is judged on its own.
    let exact = "rotated-turbo.safetensors --precision exact";
    for (model, default, reference, least) in [
        (
            "plain-turbo-convrot.safetensors",
            "exact",
            "model-turbo.gguf",
            35.0,
        ),
        (exact, "exact", "model-turbo.gguf", 35.0),
        ("rotated-turbo.safetensors", "fast", exact, 40.0),
    ] {
        let (precision, pixels) = generate(&folder, model);
        let score = psnr(&pixels, &generate(&folder, reference).1);
        assert!(
            precision == default && score > least,
            "{model}: {precision}, {score:.1} dB"
        );
    }
}

#[test]
fn quantize_undoes_the_rotation() {
    let folder = Folder::new();
    folder.write("rotated-turbo.safetensors", demo_in_int8(Some(256)));
    folder.succeed("quantize rotated-turbo.safetensors out.gguf --type Q8_0");
    let [input, output] = ["rotated-turbo.safetensors", "out.gguf"]
        .map(|name| Checkpoint::open(folder.join(name)).unwrap());
    assert_eq!(output.stored_tensors().len(), input.tensors().len());
    for tensor in input.tensors().filter(|tensor| tensor.is_for_int8_matmul()) {
        let name = tensor.name();
        let expected = Format::Q8_0.encode(&input.values(name).unwrap()).unwrap();
        assert!(
            output.get(name).unwrap().plain_data() == Some(&expected),
            "{name}"
        );
    }
}

/// FLUX 3's transformer as ComfyUI's INT8 file has it, with fused queries, keys and values.
fn flux_3_in_int8(model: &Checkpoint) -> Vec<u8> {
    let mut file = Safetensors::default();
    let values = |name: &str| model.values(name).unwrap();
    for tensor in model.tensors() {
        let name = tensor.name();
        let (true, &[rows, cols]) = (name.contains("blocks."), tensor.shape()) else {
            file.add_floats(name, tensor.shape(), &values(name));
            continue;
        };
        if let Some(block) = name.strip_suffix("q_proj.weight") {
            let qkv = ["q", "k", "v"].map(|part| values(&format!("{block}{part}_proj.weight")));
            let name = format!("{block}qkv.weight");
            file.add_int8(&name, [3 * rows, cols], &qkv.concat(), Some(256));
            file.add(&format!("{block}comfy_attention.config"), "U8", &[2], b"{}");
        } else if !name.ends_with("_proj.weight") {
            file.add_int8(name, [rows, cols], &values(name), Some(256));
        }
    }
    file.bytes()
}

#[test]
fn flux_3s_fused_int8_file_gives_the_picture_and_is_quantized_in_the_makers_layout() {
    let folder = Folder::new();
    let files = xtask::fixtures::write("flux-3", &folder.join("model")).unwrap();
    let original = Checkpoint::open(&files.transformer).unwrap();
    folder.write("int8.safetensors", flux_3_in_int8(&original));
    folder.succeed("quantize int8.safetensors out.gguf --type Q8_0");
    let output = Checkpoint::open(folder.join("out.gguf")).unwrap();
    assert_eq!(output.tensors().len(), original.tensors().len());
    let keys = output.get("single_blocks.0.k_proj.weight").unwrap();
    assert_eq!(keys.format(), Some(Format::Q8_0));

    let generate = format!("generate fog {files} {QUICK} --seed 1");
    folder.succeed(&format!("{generate} -o expected.png"));
    for model in ["int8.safetensors", "out.gguf"] {
        folder.succeed(&format!("{generate} --model {model} -o out.png"));
        let score = psnr(&folder.pixels("out.png"), &folder.pixels("expected.png"));
        assert!(score.is_finite() && score > 35.0, "{model}: {score:.1} dB");
    }
}
