//! Every path, and what is checked before any of them.

use std::future::ready;
use std::sync::Arc;

use axum::Router;
use axum::extract::{self, Request as Call};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};

use super::handler::{at_once, off_thread, waiting};
use super::refusal::{Answer, Fault};
use super::state::State;
use super::{gallery, openai, page, page_calls, sdapi};

/// A reply has each of these unless it has its own.
const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; \
         media-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub(super) fn router(state: Arc<State>) -> Router {
    const GET: MethodFilter = MethodFilter::GET;
    const POST: MethodFilter = MethodFilter::POST;
    let calls = [
        // OpenAI
        (POST, "/v1/images/generations", waiting(openai::generations)),
        (POST, "/v1/images/edits", waiting(openai::edits)),
        (GET, "/v1/models", off_thread(openai::models)),
        (GET, "/v1/models/{*id}", at_once(openai::model)),
        // AUTOMATIC1111
        (POST, "/sdapi/v1/txt2img", waiting(sdapi::txt2img)),
        (POST, "/sdapi/v1/img2img", waiting(sdapi::img2img)),
        (GET, "/sdapi/v1/options", at_once(sdapi::options)),
        (POST, "/sdapi/v1/options", waiting(sdapi::set_options)),
        (GET, "/sdapi/v1/sd-models", off_thread(sdapi::models)),
        (GET, "/sdapi/v1/loras", off_thread(sdapi::loras)),
        (GET, "/sdapi/v1/samplers", at_once(sdapi::samplers)),
        (GET, "/sdapi/v1/schedulers", at_once(sdapi::schedulers)),
        (GET, "/sdapi/v1/upscalers", at_once(sdapi::upscalers)),
        (
            GET,
            "/sdapi/v1/latent-upscale-modes",
            at_once(sdapi::nothing),
        ),
        (GET, "/sdapi/v1/sd-vae", at_once(sdapi::nothing)),
        (GET, "/sdapi/v1/sd-modules", at_once(sdapi::nothing)),
        (GET, "/sdapi/v1/progress", at_once(sdapi::progress)),
        (POST, "/sdapi/v1/interrupt", at_once(sdapi::interrupt)),
        // The page
        (POST, "/api/session", at_once(page_calls::session)),
        (GET, "/api/models", off_thread(page_calls::models)),
        (GET, "/api/model", off_thread(page_calls::model)),
        (POST, "/api/generate", waiting(page_calls::generate)),
        (GET, "/api/gallery", off_thread(gallery::list)),
        (GET, "/outputs/{name}", waiting(gallery::file)),
    ];
    let mut router = Router::new();
    for (method, path, handler) in calls {
        router = router.route(path, on(method, handler));
    }
    for &(path, content_type, bytes) in page::FILES {
        let file = move || ([(header::CONTENT_TYPE, content_type)], bytes).into_response();
        router = router.route(path, on(GET, waiting(move |_, _| ready(Ok(file())))));
    }
    router
        .fallback(at_once(|_, _| {
            Err(Fault::NotFound.because("there is no such call; OpenAI's are under /v1, and AUTOMATIC1111's under /sdapi/v1"))
        }))
        .method_not_allowed_fallback(at_once(|_, _| {
            Err(Fault::WrongMethod.because("this call takes another method"))
        }))
        .layer(from_fn_with_state(state.clone(), guarded))
        .with_state(state)
}

async fn guarded(state: extract::State<Arc<State>>, call: Call, next: Next) -> Response {
    let mut response = match check(&state, &call) {
        Err(refusal) => refusal.into_response(),
        // SillyTavern's test of the connection. With no CORS headers, it grants a browser nothing.
        Ok(()) if call.method() == Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => next.run(call).await,
    };
    for (name, value) in HEADERS {
        let entry = response.headers_mut().entry(name);
        entry.or_insert(HeaderValue::from_static(value));
    }
    response
}

fn check(state: &State, call: &Call) -> Answer<()> {
    state.guard.check_site(call.headers())?;
    let path = call.uri().path();
    // The page must load in order to ask for the key, and a saved picture has its own check.
    let is_the_pages = page::FILES.iter().any(|(own, ..)| *own == path);
    if is_the_pages || path.starts_with(gallery::PREFIX) || call.method() == Method::OPTIONS {
        return Ok(());
    }
    state.guard.check_key(call.headers())
}
