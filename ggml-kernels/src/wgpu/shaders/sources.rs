//! The files under `shaders/`.

macro_rules! embedded {
    ($($name:ident),+ $(,)?) => {
        [$((stringify!($name), include_str!(concat!("../../../shaders/", stringify!($name), ".wgsl")))),+]
    };
}

/// Each one's name and text.
pub const SOURCES: &[(&str, &str)] = &embedded![
    absmax,
    activation,
    attention,
    attention_cooperative,
    cells,
    common,
    copy_codes,
    decode,
    epilogue,
    few_tokens,
    finish,
    formats,
    fragments,
    gemm,
    gemm_cooperative,
    group_moments,
    group_norm,
    group_runs,
    heads,
    kronecker,
    map,
    norm,
    normed,
    packed,
    reduce,
    rope,
    rotation,
    round,
    tally,
    target,
    tensor,
    tiles,
    windows
];

pub fn source(name: &str) -> &'static str {
    let found = SOURCES.iter().find(|(known, _)| *known == name);
    found
        .unwrap_or_else(|| panic!("no shader is named {name}"))
        .1
}
