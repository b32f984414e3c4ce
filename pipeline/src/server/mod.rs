//! An HTTP server around a [`Pipeline`](crate::Pipeline): OpenAI's image calls, AUTOMATIC1111's, and a
//! page.
//!
//! Each call becomes a [`Request`](crate::Request) in one bounded queue, which one thread works
//! through. A client names models and LoRAs only from the server's list.
//!
//! ```no_run
//! use ggdit::server::{Server, ServerOptions};
//! use ggdit::{Cancel, ModelFiles, Options, Pipeline};
//!
//! let server = Server::bind(ServerOptions::default())?;
//! let pipeline = Pipeline::open(&ModelFiles::named("demo"), &Options::default())?;
//! println!("{}", server.url());
//! server.run(pipeline, &Cancel::new(), |_| {})?;
//! # Ok::<(), ggdit::Error>(())
//! ```

// What everything else uses.
mod limits;
mod options;
mod refusal;

// What there is to choose from.
mod description;
mod listing;
mod models;

// From a body to a job.
mod fields;
mod folders;
mod form;
mod upload;

// Running the jobs.
mod handler;
mod job;
mod queue;
mod worker;

// HTTP.
mod gallery;
mod guard;
mod listen;
mod reply;
mod routes;
mod state;

// The three kinds of client.
mod openai;
mod page;
mod page_calls;
mod sdapi;

pub use listen::Server;
pub use options::{Pinning, ServerEvent, ServerOptions};
