//! The calls of AUTOMATIC1111's `/sdapi/v1` that chat apps make.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::Request as Call;
use axum::http::request::Parts;
use serde_json::{Value, json};

use super::form::Form;
use super::job::{Job, Made, MadeFile};
use super::limits::COUNT;
use super::listing::{ListedLora, ListedModel};
use super::models::lock;
use super::options::Pinning;
use super::refusal::{Answer, Refusal};
use super::reply::{self, Results};
use super::state::{State, small_form};
use super::upload::Uploads;
use crate::{Sampler, Scheduler};

const CHECKPOINT: &str = "sd_model_checkpoint";
/// What SillyTavern and Open WebUI send unless their user changes it.
const STOCK_STEPS: [usize; 2] = [20, 50];
const STOCK_CFG: f32 = 7.0;

pub(super) async fn txt2img(state: Arc<State>, call: Call) -> Answer {
    answer(&state, call, |state, form| {
        // Without `enable_hr`, the fields of the second pass are sent and mean nothing.
        if form.is_set("enable_hr")? {
            form.rename("hr_scale", "upscale");
            form.suggest("upscale", 2);
            form.rename("denoising_strength", "upscale_strength");
        }
        Ok((read(state, form)?, ()))
    })
    .await
}

pub(super) async fn img2img(state: Arc<State>, call: Call) -> Answer {
    answer(&state, call, |state, form| {
        form.rename("init_images", "image");
        form.rename("denoising_strength", "strength");
        if form.is_set("inpainting_mask_invert")? && form.has("mask") {
            form.suggest("mask_mode", "black");
        }
        let job = read(state, form)?;
        if job.request.image.is_none() {
            let problem = "img2img needs a picture in `init_images`";
            return Err(Refusal::invalid("init_images", problem));
        }
        Ok((job, ()))
    })
    .await
}

fn read(state: &State, form: &mut Form) -> Answer<Job> {
    let batch_size = form.count("batch_size", 1, COUNT)?.unwrap_or(1);
    let count = batch_size * form.count("n_iter", 1, COUNT)?.unwrap_or(1);
    if count > COUNT {
        let problem = format!("`batch_size` times `n_iter` may be at most {COUNT}");
        return Err(Refusal::invalid("n_iter", problem));
    }
    form.rename("cfg_scale", "cfg");
    form.rename("distilled_cfg_scale", "guidance");
    form.rename("sampler_name", "sampler");
    form.rename("sampler_index", "sampler");
    let notes = [
        drop_unknown::<Sampler>(form, "sampler")?,
        drop_unknown::<Scheduler>(form, "scheduler")?,
    ];

    let overrides = form.take("override_settings").unwrap_or_default();
    let overriding = overrides[CHECKPOINT].as_str().map(String::from);
    let named = form.text("model")?.or(overriding);
    let name = named.or_else(|| lock(&state.checkpoint).clone());
    let model = state.model_or_default(name.as_deref());

    let mut job = state.job(model, form, Uploads::default())?;
    job.count = count;
    job.is_interruptible = true;
    job.notes.extend(notes.into_iter().flatten());
    job.prefer_a_still();
    job.pin(state.options.pinning);
    if state.options.pinning == Pinning::Stock {
        replace_stock_settings(&mut job);
    }
    Ok(job)
}

/// Clients have long lists of their own. For a name that is not one of ours, it gives a note.
fn drop_unknown<T: FromStr>(form: &mut Form, field: &'static str) -> Answer<Option<String>> {
    Ok(match form.text(field)? {
        Some(name) if name.parse::<T>().is_ok() => {
            form.suggest(field, name);
            None
        }
        Some(_) => Some(format!(
            "there is no such {field} here, so the model's own was used"
        )),
        None => None,
    })
}

/// Settings that were chosen for Stable Diffusion burn a distilled model's picture, and take many times
/// as long.
fn replace_stock_settings(job: &mut Job) {
    let own = job.description.defaults;
    let request = &mut job.request;
    let takes_few_steps = own.steps < STOCK_STEPS[0];
    let is_stock = |steps: &mut usize| takes_few_steps && STOCK_STEPS.contains(steps);
    if let Some(steps) = request.steps.take_if(is_stock) {
        let own = own.steps;
        let note = format!(
            "{steps} steps are a client's stock setting, so the model's own {own} were used"
        );
        job.notes.push(note);
    }
    let is_stock = |cfg: &mut f32| own.cfg == 1.0 && *cfg == STOCK_CFG;
    if let Some(cfg) = request.cfg.take_if(is_stock) {
        let note = format!("CFG {cfg} is a client's stock setting, so the model's own 1 was used");
        job.notes.push(note);
    }
}

async fn answer(
    state: &Arc<State>,
    call: Call,
    read: fn(&State, &mut Form) -> Answer<(Job, ())>,
) -> Answer {
    let (ticket, ()) = state.submit(call, read).await?;
    let results = Results::of(ticket).await?;
    let encoded = |made: &Made| match &made.file {
        MadeFile::Bytes(bytes) => Some(reply::base64(bytes)),
        MadeFile::Saved(_) => None,
    };

    // The web UI echoes the body as `parameters`, and SillyTavern's has its user's password.
    let first = &results.images[0];
    let mut used = first.used();
    used["cfg_scale"] = used["cfg"].clone();
    used["sampler_name"] = first.settings.sampler.title().into();
    used["sd_model_name"] = first.model.as_str().into();
    used["all_seeds"] = results.images.iter().map(|it| it.settings.seed).collect();
    used["notes"] = json!(results.notes);

    let mut body = json!({ "info": used.to_string(), "parameters": used });
    body["images"] = results.images.iter().filter_map(encoded).collect();
    Ok(results.reply(&body))
}

pub(super) fn options(state: &State, _: &Parts) -> Answer {
    let name = lock(&state.checkpoint).clone();
    let model = state.model_or_default(name.as_deref());
    Ok(reply::json(
        &json!({ CHECKPOINT: model.id, "samples_format": "png" }),
    ))
}

/// Only the choice of a model is kept. It is opened by the first picture that needs it.
pub(super) async fn set_options(state: Arc<State>, call: Call) -> Answer {
    if let Some(name) = small_form(call).await?.text(CHECKPOINT)? {
        *lock(&state.checkpoint) = Some(state.model_or_default(Some(&name)).id);
    }
    Ok(reply::json(&Value::Null))
}

pub(super) fn models(state: &State, _: &Parts) -> Answer {
    let listing = state.models.fresh_listing();
    let object = |model: &ListedModel| json!({ "title": model.id, "model_name": model.id, "filename": model.id });
    Ok(reply::json(&listing.models.iter().map(object).collect()))
}

pub(super) fn loras(state: &State, _: &Parts) -> Answer {
    let listing = state.models.fresh_listing();
    let object = |lora: &ListedLora| json!({ "name": lora.id, "alias": lora.id, "path": lora.id });
    Ok(reply::json(&listing.loras.iter().map(object).collect()))
}

pub(super) fn samplers(_: &State, _: &Parts) -> Answer {
    let object = |name: &'static str| {
        let title = name.parse().map_or(name, Sampler::title);
        json!({ "name": title, "aliases": [name], "options": {} })
    };
    Ok(reply::json(&Sampler::names().map(object).collect()))
}

pub(super) fn schedulers(_: &State, _: &Parts) -> Answer {
    let object = |name: &'static str| {
        let title = name.parse().map_or(name, Scheduler::title);
        json!({ "name": name, "label": title })
    };
    Ok(reply::json(&Scheduler::names().map(object).collect()))
}

pub(super) fn upscalers(_: &State, _: &Parts) -> Answer {
    Ok(reply::json(
        &json!([{ "name": "None" }, { "name": "Lanczos" }]),
    ))
}

/// For the lists of what a client cannot choose here: VAEs, and ways to upscale a latent.
pub(super) fn nothing(_: &State, _: &Parts) -> Answer {
    Ok(reply::json(&json!([])))
}

pub(super) fn progress(state: &State, _: &Parts) -> Answer {
    let running = state.queue.progress();
    let progress = running.unwrap_or_default();
    Ok(reply::json(&json!({
        "progress": progress.share,
        "eta_relative": progress.seconds_left,
        "state": {
            "job_count": usize::from(running.is_some()),
            "sampling_step": progress.step,
            "sampling_steps": progress.steps,
        },
        "current_image": null,
    })))
}

pub(super) fn interrupt(state: &State, _: &Parts) -> Answer {
    state.queue.interrupt();
    Ok(reply::json(&json!({})))
}
