# Each row is a branch's settings, or other rows joined by "+". A network is named by its role: `main` is the model's
# first, `object` the first with a classifier, `words` the first that reads text, and `scene` the one of that name.
rows:
  probe: {encoding: average, region: whole, root: false}

  # Dixit et al., "Scene classification with semantic Fisher vectors"
  nu2-fv: &semantic {encoding: fisher, network: object, descriptor: logits, sizes: one, width: 500, codewords: 100, order: 1}
  nu1-fv: {<<: *semantic, descriptor: log-probabilities}
  nu3-fv: {<<: *semantic, descriptor: log-ratios}
  nu4-fv: {<<: *semantic, descriptor: root-probabilities}
  pi-fv: {<<: *semantic, descriptor: probabilities}
  dirichlet-fv: {encoding: dirichlet, network: object, sizes: one, codewords: 50}
  fc7-fv: {<<: *semantic, descriptor: features}
  log-fc7-fv: {<<: *semantic, descriptor: log-features}
  conv5-fv: {<<: *semantic, descriptor: features, region: cells, width: 200}
  fc7-vlad: {<<: *semantic, descriptor: features, encoding: vlad, sizes: all}
  global-fc7: {encoding: average, network: object, region: whole}
  global-pi: {encoding: average, network: object, region: whole, descriptor: probabilities}
  global-scene: {encoding: average, network: scene, region: whole}
  # The paper's idea on an image-text network, whose logits are those of its words.
  word-fv: {<<: *semantic, network: words, sizes: all}
  semantic-fv: nu2-fv/sizes=each

  # Wang et al., "Weakly supervised PatchNets"
  average: {encoding: average, width: null}
  vlad: {encoding: vlad}
  fv: {encoding: fisher}
  vsad: {encoding: vsad, assignments: object}
  hybrid-average: average/network=scene+average/network=object
  hybrid-vlad: vlad/network=scene+vlad/network=object
  hybrid-fv: fv/network=scene+fv/network=object
  hybrid-vsad: vsad/network=scene+vsad/network=object
  fusion: hybrid-vsad+hybrid-fv+global-scene

tables:
  semantic-fv-table:
    [nu1-fv, nu2-fv, nu3-fv, nu4-fv, pi-fv, dirichlet-fv, fc7-fv, conv5-fv, fc7-vlad, global-fc7, global-pi]
  semantic-fv-extras:
    [nu2-fv/sizes=80, nu2-fv/sizes=96, nu2-fv/sizes=160, semantic-fv, fc7-fv/sizes=80, fc7-fv/sizes=96,
     fc7-fv/sizes=160, fc7-fv/sizes=each, log-fc7-fv]
  patchnet-table:
    [average/network=scene, vlad/network=scene, fv/network=scene, vsad/network=scene, average/network=object,
     vlad/network=object, fv/network=object, vsad/network=object, hybrid-average, hybrid-vlad, hybrid-fv, hybrid-vsad,
     fusion]
  codeword-sweep:
    [vsad/codewords=32, vsad/codewords=32/selection=random, vsad/codewords=128, vsad/codewords=128/selection=random,
     vsad, vsad/selection=random, vsad/codewords=1000]
  size-sweep: [vsad/sizes=128, vsad/sizes=64-128-192, vsad/sizes=64-96-128-160-192, vsad]
