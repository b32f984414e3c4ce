//! Flash attention.

use super::device::launch::{Cost, Launch};
use super::device::recorder::Recorder;
use super::device::span::Span;
use super::plan::layout::attends_cooperatively;
use super::shaders::catalog::{self, QUERIES};
use crate::Result;
use crate::backend::kernels::AttentionWork;

/// What turns products into scores.
pub struct Scoring {
    pub scale: f32,
    pub causal: bool,
    pub bias: Option<Span>,
}

impl Recorder<'_> {
    pub fn attend(
        &mut self,
        [q, k, v]: &[Span; 3],
        work: AttentionWork<'_>,
        scoring: &Scoring,
        out: &Span,
    ) -> Result<()> {
        let is_cooperative = attends_cooperatively(self.settings, work);
        let slice = catalog::slice(work.head_size);
        let mut first_query = 0;
        let mut first_key = 0;
        // Sequences of the same lengths go together.
        for alike in work.sequences.chunk_by(PartialEq::eq) {
            let (queries, keys) = alike[0];
            let query_rows = first_query..first_query + alike.len() * queries;
            let key_rows = first_key..first_key + alike.len() * keys;
            first_query = query_rows.end;
            first_key = key_rows.end;
            let q = q.slice_rows(query_rows.clone());
            let k = k.slice_rows(key_rows.clone());
            let v = v.slice_rows(key_rows);

            let launch = Launch::new(catalog::attention(
                self.settings,
                work.head_size,
                is_cooperative,
            ))
            .tensor("q", &q)
            .tensor("k", &k)
            .tensor("v", &v)
            .tensor("out", &out.slice_rows(query_rows))
            .number("queries", queries)
            .number("keys", keys)
            .number("head_size", work.head_size)
            .float("scale", scoring.scale);
            let launch = match is_cooperative {
                true => launch.buffer("absmax", &self.absmax(&[&q, &k, &v])?),
                false => launch
                    .tensor("bias", &scoring.bias)
                    .number("causal", scoring.causal.into()),
            };
            let items_of_head = work.head_size.div_ceil(slice) * queries.div_ceil(QUERIES);
            let each = Cost::MultiplyAdds(QUERIES * keys * (work.head_size + slice));
            self.run(launch, alike.len() * work.heads * items_of_head, each)?;
        }
        Ok(())
    }
}
