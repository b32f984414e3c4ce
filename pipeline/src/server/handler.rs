//! The three ways to answer a call. axum compiles its plumbing anew for each type of handler, so
//! they all have one.

use std::pin::Pin;
use std::sync::Arc;

use axum::extract::Request as Call;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use super::refusal::Answer;
use super::state::{State, blocking};

type Pending = Pin<Box<dyn Future<Output = Response> + Send>>;

#[derive(Clone)]
pub(super) struct Handler(Arc<dyn Fn(Arc<State>, Call) -> Pending + Send + Sync>);

/// For a call that has to wait: for its body, its turn or its job.
pub(super) fn waiting<F>(answer: impl Fn(Arc<State>, Call) -> F + Send + Sync + 'static) -> Handler
where
    F: Future<Output = Answer> + Send + 'static,
{
    Handler(Arc::new(move |state, call| {
        let answer = answer(state, call);
        Box::pin(async { answer.await.into_response() })
    }))
}

/// For a call that is answered from its head and from memory.
pub(super) fn at_once(answer: fn(&State, &Parts) -> Answer) -> Handler {
    waiting(move |state, call| std::future::ready(answer(&state, &call.into_parts().0)))
}

/// For a call that is answered from its head and from the disk.
pub(super) fn off_thread(answer: fn(&State, &Parts) -> Answer) -> Handler {
    waiting(move |state, call| {
        let (head, _) = call.into_parts();
        blocking(move || answer(&state, &head))
    })
}

impl axum::handler::Handler<Self, Arc<State>> for Handler {
    type Future = Pending;

    fn call(self, call: Call, state: Arc<State>) -> Pending {
        (self.0)(state, call)
    }
}
