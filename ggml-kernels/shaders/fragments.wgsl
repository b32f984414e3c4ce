// Cooperative matrices of SIDE × SIDE, which a subgroup multiplies in F16 and sums in F32.
//
// A driver may choose its subgroups' size for each shader. A workgroup has PATCHES subgroups of the largest size. If they
// are smaller, the spare ones only help to move data.

#if SIDE_IS_8
#const SIDE = 8
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sums = coop_mat8x8<f32, C>;
#else
#const SIDE = 16
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;
#end
