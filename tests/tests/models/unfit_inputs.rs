//! Inputs that a model cannot take are errors.

use dit_models::Grid;
use dit_models::transformers::{Conditioning, Control, Ideogram4, Prompt, Transformer};
use ggml_kernels::{Cpu, DryRun};

use crate::edited::{encoder, model};
use crate::support::{FAMILIES, TRANSFORMERS, random, text_encoder, transformer, with_pooled};

#[test]
fn inputs_that_do_not_fit_are_errors() {
    let cpu = Cpu::new().unwrap();
    let encoder = text_encoder("z-image", &encoder("z-image").open(), &cpu).unwrap();
    assert!(
        encoder
            .encode(&cpu, &[])
            .unwrap_err()
            .to_string()
            .contains("no tokens")
    );
    assert!(
        encoder
            .encode(&cpu, &[3, 512])
            .unwrap_err()
            .to_string()
            .contains("id 512")
    );

    for family in FAMILIES {
        let model = transformer(family, &model(family).open(), &cpu)
            .unwrap()
            .model;
        let text = random(&cpu, 2, model.text_width());
        let wide = random(&cpu, 2, model.text_width() + 8);
        let prepare = |grid, prompts| model.prepare(&cpu, &Conditioning::new(grid, prompts));
        assert!(prepare(Grid::image(2, 2), vec![]).is_err());
        assert!(prepare(Grid::image(0, 2), vec![Prompt::new(&text)]).is_err());
        assert!(prepare(Grid::image(2, 2), vec![Prompt::new(&wide)]).is_err());
        let denoiser = prepare(Grid::image(2, 2), vec![Prompt::new(&text)]).unwrap();
        assert!(
            denoiser
                .velocity(random(&cpu, 1, model.channels()).view(), 1.0)
                .is_err()
        );
    }
}

/// Each family's, and the one that reads no text.
fn every_transformer(b: &DryRun) -> Vec<(&'static str, Box<dyn Transformer<DryRun>>)> {
    let unconditional = Ideogram4::bind_unconditional(&model("ideogram-4").open(), b)
        .unwrap()
        .model;
    let of_family = |family| {
        (
            family,
            transformer(family, &model(family).open(), b).unwrap().model,
        )
    };
    TRANSFORMERS
        .into_iter()
        .map(of_family)
        .chain([("unconditional", Box::new(unconditional) as _)])
        .collect()
}

#[test]
fn only_wan_takes_several_frames() {
    let b = DryRun::cpu();
    for (family, model) in every_transformer(&b) {
        let text = random(&b, 2, model.text_width());
        let pooled = random(&b, 1, 128);
        let conditioning = Conditioning::new(
            Grid {
                frames: 2,
                height: 2,
                width: 2,
            },
            vec![Prompt::new(&text)],
        );
        let refusal = model
            .prepare(&b, &with_pooled(conditioning, &pooled))
            .err()
            .map(|error| error.to_string());
        let expected = (family != "wan").then_some("this transformer takes one frame, not 2");
        assert_eq!(
            (refusal.as_deref(), model.makes_video()),
            (expected, family == "wan"),
            "{family}"
        );
    }
}

#[test]
fn a_control_image_is_refused_without_a_controlnet() {
    let b = DryRun::cpu();
    for (family, model) in every_transformer(&b) {
        let text = random(&b, 2, model.text_width());
        let latent = random(&b, 4, model.channels());
        let mut conditioning = Conditioning::new(Grid::image(2, 2), vec![Prompt::new(&text)]);
        conditioning.control = Some(Control::new(&latent, 1.0));
        let message = model
            .prepare(&b, &conditioning)
            .err()
            .expect("it was ignored")
            .to_string();
        assert!(
            message.contains("needs a ControlNet"),
            "{family}: {message}"
        );
    }
}
