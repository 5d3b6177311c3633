_target_: marl.games.speaker_listener.SpeakerListener
